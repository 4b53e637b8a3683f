"""Turn a conversation into tokens with the model's own chat template, and mark those to learn.

A reply's learned tokens are those after the template's generation prompt, up to and including the
token that ends the turn. They are found by rendering the conversation with and without the reply.
"""

import functools
import re
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from job import UsageError

IGNORED = -100  # The label of a token that is not learned.
# For templates that write today's date. The real one would give a resumed run other tokens.
TODAY = date(2026, 1, 1)
DATE_CALL = re.compile(r"""strftime_now\(["'](?P<format>.*?)["']\)""")


@dataclass
class Text:
    """What the model reads in one piece, and which stretches of characters it learns."""

    characters: str = ""
    learned: list[tuple[int, int]] = field(default_factory=list)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.adds_start_token = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        markers = sorted(filter(str.strip, added), key=len, reverse=True)
        self.any_marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")

    def render(self, messages: list[dict], tools: Any = None, prompt: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "the model has no chat template. Use its instruct version, or give --chat_template"
            )
        source = self.tokenizer.get_chat_template(tools=tools)
        source = DATE_CALL.sub(lambda call: repr(TODAY.strftime(call["format"])), source)
        return self.tokenizer.apply_chat_template(
            messages, tools, chat_template=source, add_generation_prompt=prompt, tokenize=False
        )

    @functools.cached_property
    def end_of_turn(self) -> str:
        """The token that the template puts after a reply. It need not be the tokenizer's own."""
        reply = "A reply to look for"
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
        _, found, after = self.render(messages).rpartition(reply)
        marker = self.any_marker.search(after)
        if not found or marker is None:
            raise UsageError(
                "the chat template ends a reply with no special token, so the model could not "
                "learn to stop. Give --chat_template one that does"
            )
        return marker[0]

    def conversation(self, messages: list[dict], tools: Any, first_learned: int) -> list[Text]:
        """One text, unless the template rewrites earlier turns, as Qwen3's does.

        Then each reply gets a text of its own, with the context that it would have in use.
        """
        self.require_nothing_dropped(messages, tools)
        texts = [Text()]
        for number, message in enumerate(messages):
            is_empty = not message["content"].strip() and "tool_calls" not in message
            is_wanted = number >= max(1, first_learned) and message.get("weight") != 0
            if message["role"] != "assistant" or is_empty or not is_wanted:
                continue
            prompt = self.render(messages[:number], tools, prompt=True)
            whole = prompt + self.last_reply(messages[: number + 1], tools)
            end = self.end_of_reply(whole, len(prompt))
            if not whole.startswith(texts[-1].characters):
                texts.append(Text())
            texts[-1].characters = whole[:end]
            texts[-1].learned.append((len(prompt), end))
        return texts

    def last_reply(self, messages: list[dict], tools: Any) -> str:
        """What the template writes after the generation prompt."""
        prompt = self.render(messages[:-1], tools, prompt=True)
        whole = self.render(messages, tools)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        # Mistral v0.3 writes the system message only while it waits for a reply.
        if messages[0]["role"] == "system" and whole == self.render(messages[1:], tools):
            return self.last_reply(messages[1:], tools)
        raise UsageError(
            "the chat template's generation prompt is not how it begins this reply, so the reply "
            "cannot be told apart. Give --chat_template one where it is"
        )

    def end_of_reply(self, whole: str, start: int) -> int:
        markers = list(self.any_marker.finditer(whole, start))
        usual = [marker for marker in markers if marker[0] == self.end_of_turn]
        if not markers:
            raise UsageError("the chat template does not end this reply with a special token")
        return (usual or markers)[-1].end()  # A call of a tool may end with another.

    def require_nothing_dropped(self, messages: list[dict], tools: Any) -> None:
        """Some templates leave out what they do not know, and say nothing."""
        if tools and self.render(messages, tools) == self.render(messages):
            raise UsageError("the chat template ignores tools. Use a model that has them")
        for number, message in enumerate(messages):
            role = message["role"]
            if role in ("user", "assistant") and message.keys() == {"role", "content"}:
                continue  # Every template knows these.
            # A system message may be merged into the next turn, so render that too.
            end = number + (1 if role == "assistant" else 2)
            rendered = self.render(messages[:end], tools)
            for part in filter(message.get, ("content", "reasoning_content", "tool_calls")):
                changed = dict(message)
                if part == "tool_calls":
                    del changed[part]
                else:
                    changed[part] += " and more"
                others = [*messages[:number], changed, *messages[number + 1 : end]]
                if self.render(others, tools) == rendered:
                    raise UsageError(
                        f"the chat template ignores the {part} of this {role} turn. Remove it, or "
                        "use another template"
                    )

    def plain(self, prompt: str, completion: str) -> list[Text]:
        """Text with no template. Only the completion and the end token are learned."""
        end_token = self.tokenizer.eos_token
        if end_token is None:
            raise UsageError("the tokenizer has no end token. Set eos_token in its config")
        if not completion.strip():
            return []
        whole = prompt + completion.removesuffix(end_token) + end_token
        return [Text(whole, [(len(prompt), len(whole))])]

    def tokenise(self, text: Text) -> tuple[list[int], list[int]]:
        """Tokens and their labels. The text is tokenised whole, as it will be in use."""
        encoded = self.tokenizer(
            text.characters, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = encoded["input_ids"]
        labels = []
        for token, (first, last) in zip(tokens, encoded["offset_mapping"], strict=True):
            # Some tokenizers give a space at 7 the offsets (8, 8). Count it as (7, 8).
            first = min(first, last - 1)
            is_learned = any(first < end and last > start for start, end in text.learned)
            labels.append(token if is_learned else IGNORED)
        start_token = self.tokenizer.bos_token_id
        if self.adds_start_token and tokens[:1] != [start_token]:
            tokens = [start_token, *tokens]
            labels = [IGNORED, *labels]
        return tokens, [IGNORED, *labels[1:]][: len(tokens)]  # Nothing predicts the first token.
