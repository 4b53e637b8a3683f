"""Turn a conversation into tokens with the model's own chat template, and mark those to learn.

A reply's learned tokens are those after the template's generation prompt, up to and including the
token that ends the turn. They are found by rendering the conversation with and without the reply.
The tokens before them are those that `apply_chat_template` gives the model in use.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Callable
from datetime import date
from typing import Any

import jinja2
from formats import REASONING, Conversation, Plain

from support.runtime import UsageError
from values import as_json, texts_in

IGNORED = -100  # The label of a token that is not learned.
# For templates that write today's date. The real one would give a resumed run other tokens.
TODAY = date(2026, 1, 1)
DATE_CALL = re.compile(r"""strftime_now\(["'](?P<format>.*?)["']\)""")
THINKING_TAG = re.compile(r"</?think>")
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold one, and no tokenizer takes it.

Sequence = tuple[list[int], list[int]]  # Tokens, and their labels.
Render = Callable[..., str]


class Template:
    def __init__(self, tokenizer: Any, seq_len: int = 2**31) -> None:
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.adds_start_token = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        added = tokenizer.added_tokens_decoder.items()
        self.markers = {token.content: number for number, token in added if token.content.strip()}
        longest_first = sorted(self.markers, key=len, reverse=True)
        self.any_marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render(self, messages: list[dict], prompt: bool = False, **settings: Any) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "the model has no chat template. Use its instruct version, or give --chat_template"
            )
        source = self.tokenizer.get_chat_template(tools=settings.get("tools"))
        source = DATE_CALL.sub(lambda call: repr(TODAY.strftime(call["format"])), source)
        settings |= {"chat_template": source, "add_generation_prompt": prompt}
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **settings)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"the chat template refuses it: {error}") from error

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

    def with_a_call(self, arguments: Any) -> str:
        """What the template writes for a call, or nothing if it refuses."""
        function = {"name": "look_up", "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return self.render([{"role": "user", "content": "Hello"}, reply])
        except UsageError:
            return ""

    @functools.cached_property
    def takes_arguments_as_text(self) -> bool:
        """Most templates write a call's arguments as JSON. DeepSeek's needs that done for it."""
        arguments = {"key": "value"}
        text = json.dumps(arguments)
        from_object = self.with_a_call(arguments)
        takes_objects = bool(from_object) and repr(arguments) not in from_object
        return not takes_objects and text in self.with_a_call(text)

    def ignores_tools(self, conversation: Conversation) -> bool:
        """DeepSeek's writes calls, but never the list of tools, in use either."""
        if not conversation.tools or not conversation.replies:
            return False
        messages = conversation.messages[: conversation.replies[0]]
        render: Render = functools.partial(self.render, messages, True, **conversation.settings)
        if render(tools=conversation.tools) != render(tools=None):
            return False
        if "look_up" not in self.with_a_call({}) + self.with_a_call("{}"):
            raise UsageError("the chat template ignores tools. Use a model that has them")
        return True

    def write_arguments(self, conversation: Conversation) -> None:
        for message in conversation.messages:
            for function in functions_of(message):
                if "arguments" in function and self.takes_arguments_as_text:
                    function["arguments"] = as_json(function["arguments"])

    def conversation(self, conversation: Conversation) -> list[Sequence]:
        """One sequence, as long as each prompt begins with the tokens of the turns before.

        Qwen3's template rewrites earlier turns. Then each reply gets a sequence of its own, with
        the context that it would have in use.
        """
        messages = conversation.messages
        settings: dict[str, Any] = conversation.settings | {"tools": conversation.tools}
        render: Render = functools.partial(self.render, **settings)
        sequences: list[Sequence] = []
        held = ""  # The text of the last sequence, if the next prompt can add to it.
        last_token = ""
        checked = 0
        for number in conversation.replies:
            prompt = render(messages[:number], prompt=True)
            require_context(render, messages[:number], checked, prompt)
            checked = number
            if held and prompt.startswith(held):
                # Text is split at special tokens first, so only what follows the last one is new.
                text = last_token + prompt.removeprefix(held)
                new_tokens = self.encode(text)[1:]
            else:
                text = prompt
                new_tokens = self.encode(text)
                sequences.append(([], []))
            tokens, labels = sequences[-1]
            tokens += new_tokens
            labels += [IGNORED] * len(new_tokens)
            # No later prompt is shorter than one that ends with a user's turn.
            if len(tokens) > self.seq_len and messages[number - 1]["role"] == "user":
                break

            reply = self.last_reply(render, messages[: number + 1], prompt)
            require_all_learned(messages[number], number, reply)
            reply_tokens, is_usual_split = self.encode_reply(text, reply)
            tokens += reply_tokens
            labels += reply_tokens
            last_token = self.tokenizer.convert_ids_to_tokens(reply_tokens[-1])
            can_go_on = is_usual_split and last_token in self.markers and reply.endswith(last_token)
            held = prompt + reply if can_go_on else ""
        return sequences

    def last_reply(self, render: Render, messages: list[dict], prompt: str) -> str:
        """What the template writes after the generation prompt, up to the end of the turn."""
        whole = render(messages)
        if whole.startswith(prompt):
            return whole[len(prompt) : self.end_of_reply(whole, len(prompt))]
        # Mistral v0.3 writes the system message only while it waits for a reply.
        if messages[0]["role"] == "system" and whole == render(messages[1:]):
            return self.last_reply(render, messages[1:], render(messages[1:-1], prompt=True))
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

    def plain(self, plain: Plain) -> list[Sequence]:
        """Text with no template. Only the completion and the end token are learned."""
        end_token = self.tokenizer.eos_token
        if end_token is None:
            raise UsageError("the tokenizer has no end token. Set eos_token in its config")
        if not plain.completion.strip():
            return []
        prompt_tokens = self.encode(plain.prompt)
        reply_tokens: list[int] = []
        if len(prompt_tokens) <= self.seq_len:
            completion = plain.completion.removesuffix(end_token) + end_token
            reply_tokens, _ = self.encode_reply(plain.prompt, completion)
        tokens = self.with_start_token(prompt_tokens + reply_tokens)
        labels = [IGNORED] * (len(tokens) - len(reply_tokens)) + reply_tokens
        labels[0] = IGNORED  # Nothing predicts the first token.
        return [(tokens, labels)]

    def with_start_token(self, tokens: list[int]) -> list[int]:
        """For plain text. A chat template writes its own, or has none."""
        start = [self.tokenizer.bos_token_id]
        return start + tokens if self.adds_start_token and tokens[:1] != start else tokens

    def encode(self, text: str) -> list[int]:
        """A tokenizer takes 400 bytes a character, so a long text is read only as far as needed."""
        if half := SURROGATE.search(text):
            raise UsageError(f"{half[0]!a} is half of a character. Remove it")
        size = 8 * self.seq_len + 1024
        while True:
            tokens = self.tokenizer.encode(text[:size], add_special_tokens=False, verbose=False)
            if size >= len(text) or len(tokens) > 2 * self.seq_len + 64:
                return tokens
            size *= 2

    def encode_reply(self, prompt: str, reply: str) -> tuple[list[int], bool]:
        """The tokens that must follow the prompt's own, and whether the whole text has them too.

        It does not if a token would span both, as a space and a word, or two line breaks, do.
        """
        prompt_tokens = self.encode(prompt)
        whole = self.encode(prompt + reply)
        unknown = self.tokenizer.unk_token
        if self.tokenizer.unk_token_id in whole[len(prompt_tokens) :] and unknown not in reply:
            raise UsageError(f"the tokenizer reads part of the reply {reply!r:.60} as {unknown}")
        if whole[: len(prompt_tokens)] == prompt_tokens:
            return whole[len(prompt_tokens) :], True
        # Some tokenizers put a space before a text. After other text, they do not.
        for before in ("", "\n", "0"):
            tokens = self.encode(before + reply)[len(self.encode(before)) :]
            beginning = self.tokenizer.decode(prompt_tokens + tokens[:16]).rstrip("\ufffd")
            if self.tokenizer.decode(whole).startswith(beginning):
                return tokens, False
        raise UsageError(f"the tokenizer cannot begin the reply {reply!r:.60} after its prompt")


def functions_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.get("tool_calls", [])]


def require_context(render: Render, messages: list[dict], first: int, prompt: str) -> None:
    """Some templates leave out what they do not know, and say nothing."""
    for number, message in enumerate(messages[first:], first):
        if message["role"] in ("user", "assistant") or not message["content"]:
            continue  # Every template knows these.
        changed = [*messages]
        changed[number] = message | {"content": message["content"] + " and more"}
        if render(changed, prompt=True) == prompt:
            raise UsageError(
                f"the chat template ignores turn {number + 1}, whose role is {message['role']}. "
                "Remove it, or use another template"
            )


def require_all_learned(message: dict[str, Any], number: int, learned: str) -> None:
    """All the text and calls of a reply are in what is learned. Spacing and quoting may differ."""
    parts = {
        "content": THINKING_TAG.split(message["content"]),  # A template may write its own tags.
        "reasoning": [*{message.get(key) or "" for key in REASONING}],
        "tool call": [],
    }
    for function in functions_of(message):
        parts["tool call"] += texts_in(function.get("name"))
        parts["tool call"] += texts_in(function.get("arguments", function.get("parameters")))

    learned = without_spaces(learned)
    for part, texts in parts.items():
        for text, times in Counter(filter(str.strip, texts)).items():
            quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
            spellings = {text, *(spelling[1:-1] for spelling in quoted)}
            if sum(map(learned.count, set(map(without_spaces, spellings)))) < times:
                raise UsageError(
                    f"the chat template leaves {text.strip()!r:.60} out of the {part} of turn "
                    f"{number + 1}. Remove it, or use a template that keeps it"
                )


def without_spaces(text: str) -> str:
    return "".join(text.split())
