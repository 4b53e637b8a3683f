"""Read a row as a prompt for GRPO, with its last reply as the reference if it has one."""

from typing import Any

from formats import Plain, Seen, Standard, as_turns, standard_of

from support.runtime import UsageError


def prompt_of(values: dict[str, Any], seen: Seen, needs_reference: bool) -> list[Standard]:
    """A prompt alone gets an empty reply, so that it goes through the template as any row does."""
    if "prompt" in values:
        reply = "" if values.get("completion") is None else values["completion"]
        values["completion"] = reply
        if turns := as_turns(values["prompt"]):
            values["prompt"] = turns
            values["completion"] = as_turns(reply) or [{"role": "assistant", "content": reply}]
    standard = standard_of(values, seen)

    if isinstance(standard, Plain):
        has_prompt = bool(standard.prompt.strip())
        has_reference = bool(standard.completion.strip())
    else:
        messages = standard.messages
        if not messages or messages[-1]["role"] != "assistant":
            standard.add_text("assistant", "")
        has_prompt = len(messages) > 1 and any(turn["content"].strip() for turn in messages[:-1])
        if has_prompt and messages[-2]["role"] == "assistant":
            raise UsageError("its prompt ends with the assistant's turn. End it with the user's")
        has_reference = bool(messages[-1]["content"].strip()) or "tool_calls" in messages[-1]
        standard.replies = [len(messages) - 1]
    if has_prompt and needs_reference and not has_reference:
        raise UsageError(
            "it has no reply for --score exact to compare with. Give --score a file with your "
            "reward function. Or name both columns, as in --columns prompt=question "
            "completion=answer, or --columns instruction=question output=answer"
        )
    return [standard] if has_prompt else []
