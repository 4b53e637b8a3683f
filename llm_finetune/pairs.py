"""Read a preference pair as two conversations, or two plain texts, with the same prompt."""

import os
import re
from typing import Any

from formats import (
    ALPACA,
    TOOLS,
    Conversation,
    Plain,
    Seen,
    Standard,
    add_turn,
    as_turns,
    conversation_of,
)

from support.runtime import UsageError
from values import as_text

SIDES = ("chosen", "rejected")
PROMPTS = ("prompt", "instruction", "messages", "conversations")  # The first that a row has counts.
NO_PROMPT = (
    "chosen and rejected should share a prompt, and then each have a reply. If the prompt is in "
    "another column, name it, as in --columns instruction=question"
)


def pair_of(values: dict[str, Any], seen: Seen, may_be_implied: bool) -> list[Standard]:
    """Chosen and rejected. Neither, if one has no reply or the two are the same."""
    if isinstance(values.get("messages"), dict):  # OpenAI's has the turns and tools in one object.
        values = values | values["messages"]
    given = {name: value for name, value in values.items() if value not in (None, "")}
    source = next(filter(given.__contains__, PROMPTS), "prompt")
    prompt = given.get(source, "")
    unused = {*PROMPTS, *ALPACA} - ({*ALPACA} if source == "instruction" else {source, "system"})
    seen.unused_columns |= given.keys() & unused
    if source == "prompt" and not any(map(as_turns, [prompt, *map(values.get, SIDES)])):
        seen.unused_columns |= given.keys() & {"system", *TOOLS}
        if not prompt and not may_be_implied:
            raise UsageError(f"{NO_PROMPT}. If both begin with it, give --columns prompt=")
        chosen_text, rejected_text = (as_text(values[name], name) for name in SIDES)
        return plain_pair(as_text(prompt, source), chosen_text, rejected_text)

    context = {name: value for name, value in given.items() if name not in unused}
    if "prompt" in context:
        context["prompt"] = as_turns(prompt) or [{"role": "user", "content": prompt}]
    chosen, rejected = (with_prompt(values[name], context, seen) for name in SIDES)
    both = enumerate(zip(chosen.messages, rejected.messages, strict=False))
    shared = next((number for number, (one, other) in both if one != other), None)
    if shared is None:
        return []
    for side in (chosen, rejected):
        if not shared or side.messages[shared]["role"] != "assistant":
            raise UsageError(NO_PROMPT)
        side.replies = [number for number in side.replies if number >= shared]
    if not rejected.messages[shared]["content"].strip():  # Saying nothing can be the worse reply.
        rejected.replies = sorted({shared, *rejected.replies})
    return [chosen, rejected]


def with_prompt(side: Any, context: dict[str, Any], seen: Seen) -> Conversation:
    """A side that does not begin with a reply has the prompt in it, which the row may repeat."""
    turns = as_turns(side) or [{"role": "assistant", "content": side}]
    [first] = conversation_of({"messages": turns[:1]}, seen).messages
    conversation = conversation_of(context, seen)
    prompt = conversation.messages
    if first["role"] == "assistant":
        if prompt and prompt[-1]["role"] == "assistant":
            raise UsageError("its prompt ends with the assistant's turn. End it with the user's")
    elif first in prompt:
        del prompt[prompt.index(first) :]
    elif first["role"] == "system":
        prompt.clear()
    else:
        prompt[:] = [turn for turn in prompt if turn["role"] == "system"]
    conversation.replies = []
    for turn in turns:
        add_turn(conversation, turn, True, seen)
    return conversation


def plain_pair(prompt: str, chosen: str, rejected: str) -> list[Standard]:
    if not prompt:  # It is what both begin with, in whole words if the language has spaces.
        shared = os.path.commonprefix([chosen, rejected])
        words = re.match(r".*\S(?= )", shared, re.DOTALL)
        prompt = words[0] if words else shared
        chosen = chosen.removeprefix(prompt)
        rejected = rejected.removeprefix(prompt)
    if not chosen.strip():
        return []
    if not prompt:
        raise UsageError(NO_PROMPT)
    return [Plain(prompt, chosen), Plain(prompt, rejected)]
