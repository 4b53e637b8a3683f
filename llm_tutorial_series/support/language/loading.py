"""From --data and --test_data to the training and the held-out sequences."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..runtime import UsageError, gather, on_every_rank, once_per_node, say
from .architecture import Architecture
from .corpus import Corpus
from .data_paths import data_sources
from .layouts import Layout
from .llama_config import PRESETS
from .mixture import Mixture
from .model_source import COMPANIONS, add_tokenizer, locate, read_config
from .sequences import Sequences, all_of, describe_split, hold_out
from .stored_tokens import StoredTokens, single_token
from .token_cache import CachedFile, TokenCache
from .tokenizing import Bytes


def name_of(paths: list[Path]) -> str:
    return str(paths[0]) if len(paths) == 1 else f"{paths[0]} (and {len(paths) - 1:,} more)"


def join_files(files: list[CachedFile], tokenizer: Bytes) -> StoredTokens:
    empty = [file for file in files if file.kind == "empty"]
    if len(empty) == len(files):
        raise UsageError(f"{empty[0].source} is empty. Give a file that has text.")
    for file in empty:
        say(f"note: {file.source} is empty.")
    files = [file for file in files if file.kind != "empty"]
    kinds = {file.kind: file.source for file in files}
    if "examples" in kinds:
        if len(kinds) > 1:
            other = kinds.get("text") or kinds["documents"]
            raise UsageError(
                f"{kinds['examples']} has prompts and completions, and {other} has not. To train "
                "on both, give each as a value of --data, and mix them with --data_weights."
            )
        tokens = [block for file in files for block in file.tokens]
        return StoredTokens("examples", tokens, [block for file in files for block in file.spans])

    end = single_token(tokenizer.end)
    tokens = [] if tokenizer.start else [end]  # The first prediction needs an input.
    for number, file in enumerate(files, 1):
        tokens += file.tokens
        if file.kind == "text" and number < len(files):
            tokens.append(end)
    return StoredTokens(" and ".join(kinds), tokens, [])


def tokenise_groups(
    groups: list[list[Path]], cache: TokenCache, args: Namespace
) -> list[StoredTokens]:
    paths = list(dict.fromkeys(path for group in groups for path in group))
    try:
        cached = cache.tokenise([Corpus(path, args.encoding, args.as_text) for path in paths])
    except OSError as error:
        raise UsageError(
            f"cannot use {cache.directory}: {error.strerror}. Choose another --cache_dir."
        ) from error
    by_path = dict(zip(paths, cached, strict=True))
    return [join_files([by_path[path] for path in group], cache.tokenizer) for group in groups]


def open_cache(tokenizer: Bytes, args: Namespace) -> TokenCache:
    return TokenCache(args.cache_dir or args.out / "tokens", tokenizer)


def tokenise_only(architecture: Architecture, args: Namespace) -> None:
    """It needs no device and no process group. Several processes share the work through locks."""
    source = read_config(args.model, architecture)
    if args.model not in PRESETS:
        add_tokenizer(source, locate(args.model, *COMPANIONS))
    sources, held_out = data_sources(args)
    groups = [*sources, held_out] if held_out else sources
    cache = open_cache(source.tokenizer, args)
    for group, stored in zip(groups, tokenise_groups(groups, cache, args), strict=True):
        say(f"{stored.length:,} tokens of {name_of(group)} are in {cache.directory}.")


def load_text(
    tokenizer: Bytes, layout: Layout, device: torch.device, args: Namespace
) -> tuple[Mixture, Mixture, dict[str, Any]]:
    """Call on every rank. The training and held-out sequences, and the facts that identify them."""
    sources, held_out = once_per_node(lambda: data_sources(args), args.timeout)
    groups = [*sources, held_out] if held_out else sources
    cache = open_cache(tokenizer, args)
    # Ranks share work through the cache, and a pipe has only one reader.
    can_share = cache.writable and all(path.is_file() for group in groups for path in group)
    run = on_every_rank if all(gather(can_share, args.timeout)) else once_per_node
    stored = run(lambda: tokenise_groups(groups, cache, args), args.timeout)

    names = list(map(name_of, groups))
    parts = [all_of(*pair, layout, device, args) for pair in zip(stored, names, strict=True)]
    tests = [parts.pop()] if held_out else list(map(hold_out, parts, names))
    for number, part in enumerate(parts):
        if held_out:
            describe_split(part, tests[0], names[number], names[-1])
        else:
            describe_split(part, tests[number], names[number], None)
    train = Mixture(parts, args.data_weights)
    describe_passes(train, names, layout, args)

    facts = {"data": identify(parts), "held_out": identify(tests), "tokenizer": tokenizer.name}
    if len(parts) > 1:
        facts["data"] += f", mixed as {' : '.join(map(str, train.shares))}"
    return train, Mixture(tests), facts


def identify(sources: list[Sequences]) -> str:
    return " + ".join(f"{each.tokens} tokens, checksum {each.file.checksum}" for each in sources)


def filled_share(source: Sequences) -> float:
    """How much of a sequence is not padding, from a sample of the examples."""
    if not source.file.examples:
        return 1
    spans = source.examples(list(range(min(len(source), 1000))))
    lengths = np.minimum(spans[:, 2] - spans[:, 0] - 1, source.args.seq_len)
    return float(lengths.mean()) / source.args.seq_len


def describe_passes(train: Mixture, names: list[str], layout: Layout, args: Namespace) -> None:
    counts = train.counts(args.steps * args.global_batch_size)
    passes = [
        f"{count / len(source):,.2f} passes over {name}"
        for count, source, name in zip(counts, train.sources, names, strict=False)
    ]
    shares = zip(train.shares, train.sources, strict=True)
    filled_rows = args.global_batch_size * sum(n * filled_share(source) for n, source in shares)
    rows = layout.rows(args) * layout.accumulate * layout.data_parallel_size
    padding = max(0, 1 - float(filled_rows) / rows)
    say(f"{args.steps:,} steps make {', '.join(passes)} | {padding:.0%} of a batch is padding")
