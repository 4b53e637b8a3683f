"""Turn a conversation into tokens with the model's own chat template, and mark those to learn.

A reply's learned tokens are those after the template's generation prompt, up to and including the
token that ends the turn. They are found by rendering the conversation with and without the reply.
The tokens before them are those that `apply_chat_template` gives the model in use.
"""

import contextlib
import functools
import json
import os
import re
from collections import Counter
from collections.abc import Callable
from datetime import date
from typing import Any

import jinja2
from formats import REASONING, Conversation, Plain
from tokenizers import AddedToken

from support.runtime import UsageError
from values import as_json, texts_in

IGNORED = -100  # The label of a token that is not learned.
# For templates that write today's date. The real one would give a resumed run other tokens.
TODAY = date(2026, 1, 1)
DATE_CALL = re.compile(r"""strftime_now\(["'](?P<format>.*?)["']\)""")
THINKING_TAG = re.compile(r"</?think>")
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")  # What a template's marker looks like.
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold one, and no tokenizer takes it.

Sequence = tuple[list[int], list[int]]  # Tokens, and their labels.
Render = Callable[..., str]

# A conversation to find out what a template writes.
QUESTION = {"role": "user", "content": "Hello"}
REPLY = {"role": "assistant", "content": "A reply to look for"}
RESULT = {"role": "tool", "content": "4", "name": "look_up", "tool_call_id": "call00001"}


class Template:
    def __init__(self, tokenizer: Any, settings: dict[str, Any], seq_len: int = 2**31) -> None:
        self.tokenizer = tokenizer
        self.settings = settings  # Such as enable_thinking. A row's own come first.
        self.seq_len = seq_len
        self.ends: set[int] = set()  # The last token of each reply so far.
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
        settings = (
            self.settings | settings | {"chat_template": source, "add_generation_prompt": prompt}
        )
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **settings)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"the chat template refuses it: {error}") from error

    def after_reply(self, *later: dict) -> str:
        return self.render([QUESTION, REPLY, *later]).partition(REPLY["content"])[2]

    @functools.cached_property
    def leaves_turns_open(self) -> bool:
        """GLM's writes nothing after a reply. The model stops at the next turn's marker."""
        return not self.any_marker.search(self.after_reply())

    @functools.cached_property
    def end_of_turn(self) -> str:
        """The token that the template puts after a reply. It need not be the tokenizer's own."""
        at_the_end = self.after_reply().rstrip()
        before_more = self.after_reply(QUESTION)
        markers = self.any_marker.findall(at_the_end) or self.any_marker.findall(before_more)[:1]
        if not markers:
            raise UsageError(
                "the chat template ends a reply with no special token, so the model could not "
                "learn to stop. Give --chat_template one that does"
            )
        # Of several, the later ones may end the whole conversation, and not the turn.
        return markers[-1] if before_more.startswith(at_the_end) else markers[0]

    @functools.cached_property
    def end_of_call(self) -> str:
        """Where turns are left open, it is the marker of the tool's turn."""
        arguments = "{}" if self.takes_arguments_as_text else {}
        result = self.with_a_call(arguments, RESULT).removeprefix(self.with_a_call(arguments))
        return [*self.any_marker.findall(result), self.end_of_turn][0]

    def with_a_call(self, arguments: Any, *later: dict) -> str:
        """What the template writes for a call, or nothing if it refuses."""
        function = {"name": "look_up", "arguments": arguments}
        call = {"id": "call00001", "type": "function", "function": function}
        try:
            return self.render([QUESTION, REPLY | {"content": "", "tool_calls": [call]}, *later])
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

    def renderer(self, conversation: Conversation) -> Render:
        settings: dict[str, Any] = conversation.settings | {"tools": conversation.tools}
        return functools.partial(self.render, **settings)

    def ignores_tools(self, conversation: Conversation) -> bool:
        """DeepSeek's writes calls, but never the list of tools, in use either."""
        if not conversation.tools or not conversation.replies:
            return False
        messages = conversation.messages[: conversation.replies[0]]
        render = self.renderer(conversation)
        if render(messages, True) != render(messages, True, tools=None):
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
        render = self.renderer(conversation)
        sequences: list[Sequence] = []
        held = ""  # The text of the last sequence, if the next prompt can add to it.
        last_token = ""
        checked = 0
        self.ends.add(self.markers[self.end_of_turn])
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
            is_whole = last_token in self.markers and reply.endswith(last_token)
            if is_whole:
                self.ends.add(reply_tokens[-1])
            held = prompt + reply if is_whole and is_usual_split else ""
        return sequences

    def last_reply(self, render: Render, messages: list[dict], prompt: str) -> str:
        """What the template writes after the generation prompt, up to the end of the turn."""
        whole = render(messages)
        # Mistral v0.3 writes the system message only while it waits for a reply.
        is_lost = not whole.startswith(prompt) and messages[0]["role"] == "system"
        if is_lost and whole == render(messages[1:]):
            return self.last_reply(render, messages[1:], render(messages[1:-1], prompt=True))
        if whole.startswith(prompt):
            reply = whole.removeprefix(prompt)
        else:
            reply = after_another_opening(whole, prompt, messages[-1])

        if self.leaves_turns_open:
            return reply + (self.end_of_call if "tool_calls" in messages[-1] else self.end_of_turn)
        markers = list(self.any_marker.finditer(reply))
        usual = [marker for marker in markers if marker[0] == self.end_of_turn]
        if not markers:
            raise UsageError("the chat template does not end this reply with a special token")
        return reply[: (usual or markers)[-1].end()]  # A call of a tool may end with another.

    def last_exchange(self, standard: Conversation | Plain) -> tuple[list[int], str, str]:
        """The tokens that ask for the last reply; that reply; and how the template writes it."""
        if isinstance(standard, Plain):
            prompt_tokens = self.with_start_token(self.encode(standard.prompt))
            completion = standard.completion.removesuffix(self.tokenizer.eos_token)
            return prompt_tokens, completion, completion
        self.write_arguments(standard)
        render = self.renderer(standard)
        messages = standard.messages[: standard.replies[-1] + 1]
        prompt = render(messages[:-1], prompt=True)
        written = self.reply_text(self.encode(self.last_reply(render, messages, prompt))[:-1])
        reply = written if "tool_calls" in messages[-1] else messages[-1]["content"]
        return self.encode(prompt), reply, written

    def after_last_marker(self, tokens: list[int]) -> str:
        """The answer, however the model marks its reasoning."""
        return self.any_marker.split(self.tokenizer.decode(tokens))[-1]

    def reply_text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def plain(self, plain: Plain) -> list[Sequence]:
        """Text with no template. Only the completion and the end token are learned."""
        end_token = self.tokenizer.eos_token
        if end_token is None:
            raise UsageError("the tokenizer has no end token. Set eos_token in its config")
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


def add_markers(tokenizer: Any, own_template: str, settings: dict[str, Any]) -> list[int]:
    """Make a token of each tag that a new template writes, and the model's own does not."""
    render = Template(tokenizer, settings).render
    messages = [QUESTION, REPLY, QUESTION]
    text = render(messages[:2]) + render(messages, prompt=True)
    with contextlib.suppress(UsageError):
        text += render([QUESTION | {"role": "system"}, *messages])
    known = own_template + " ".join(tokenizer.get_added_vocab())
    tags = [tag for tag in dict.fromkeys(TAG.findall(text)) if tag not in known]
    for tag in tags:
        # Decoding drops special tokens. Tags such as <think> and <final_answer> should stay.
        is_text = tag[1:-1].isalpha() or f"</{tag.lstrip('</')}" in text
        tokenizer.add_tokens(AddedToken(tag, normalized=False, special=not is_text))
    return tokenizer.convert_tokens_to_ids(tags)


def after_another_opening(whole: str, prompt: str, message: dict[str, Any]) -> str:
    """The reply, where only the prompt ends with some tags, such as an empty or an open thought."""
    shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([whole, prompt]))  # Not half a tag.
    opening = prompt.removeprefix(shared).strip()
    reply = whole.removeprefix(shared)
    tags = TAG.findall(opening)
    are_tags = not opening or (TAG.match(opening) and opening.endswith(tags[-1]))
    if not are_tags or len(tags) > 2 or any(tag in reply for tag in tags):
        raise UsageError(
            "the chat template's generation prompt is not how it begins this reply, so the reply "
            "cannot be told apart. If the reply has reasoning, turn thinking on with "
            "--chat_template_kwargs. If not, give --chat_template another"
        )
    if not prompt.rstrip().endswith("<think>") or "</think>" in reply:
        return reply
    # In use the model must close the thought, which R1's template leaves out of a finished reply.
    inline = message["content"].rpartition("</think>")[0].replace("<think>", "", 1).lstrip()
    return next(filter(None, map(message.get, REASONING)), inline) + "</think>" + reply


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
