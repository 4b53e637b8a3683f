"""Tokenise files as the language-model lessons do, in this process."""

from argparse import Namespace

from llm_tutorial_series.support.language.loading import tokenise_groups
from llm_tutorial_series.support.language.token_cache import TokenCache
from llm_tutorial_series.support.language.tokenizing import Bytes


def stored(paths, cache, tokenizer=None, as_text=False):
    args = Namespace(encoding=None, as_text=as_text)
    return tokenise_groups([paths], TokenCache(cache, tokenizer or Bytes()), args)[0]


def all_tokens(file):
    return file.tokens()[:].tolist()
