"""Bring a row of any known format into one of two shapes: a conversation, or a plain text."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from support.runtime import UsageError
from values import MOST_TURNS, Arguments, as_json, as_text, parsed

TOOLS = ["tools", "functions", "chat_template_kwargs"]
# In order of preference: the columns that each format needs, and those that it may have.
CHATS = {
    "messages": (["messages"], ["system", *TOOLS]),
    "ShareGPT": (["conversations"], ["system", *TOOLS]),
    "Alpaca": (["instruction", "output"], ["input", "system", "history"]),
    "Dolly": (["instruction", "response"], ["context", "system"]),
    "prompt and completion": (["prompt", "completion"], TOOLS),
}
ALPACA = ["instruction", "input", "context", "system", "history"]
FORMATS: dict[str, dict[str, Any]] = {  # For each script.
    "finetune": CHATS | {"text": (["text"], [])},
    "dpo": {
        "pairs": (["chosen", "rejected"], ["prompt", "messages", "conversations", *ALPACA, *TOOLS])
    },
    "grpo": CHATS
    | {"prompt and completion": (["prompt", "completion"], ["system", *TOOLS])}
    | {"prompts": (["prompt"], ["system", *TOOLS]), "instructions": (["instruction"], ALPACA)},
}
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
# A row or a turn is not learned if one of these says no.
MARKS = ["train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "weight"]
ANSWERS = {"true": True, "yes": True, "1": True, "1.0": True}
ANSWERS |= {"false": False, "no": False, "0": False, "0.0": False}
REASONING = ("reasoning_content", "reasoning", "thinking")  # To transformers, these are one.
TURN_KEYS = {"role", "content", "tool_calls", "tool_call_id", *REASONING}


@dataclass
class Plain:
    prompt: str
    completion: str


@dataclass
class Conversation:
    messages: list[dict[str, Any]] = field(default_factory=list)
    replies: list[int] = field(default_factory=list)  # Which of the messages are to be learned.
    tools: list[dict[str, Any]] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # For the template.

    def add(self, message: dict[str, Any], is_learned: bool = True) -> None:
        if len(self.messages) == MOST_TURNS:
            raise UsageError(f"it has more than {MOST_TURNS:,} turns, which is the limit. Split it")
        is_filled = message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING)))
        # An opening greeting is no reply: no prompt leads to it.
        if message["role"] == "assistant" and is_learned and is_filled and self.messages:
            self.replies.append(len(self.messages))
        self.messages.append(message)

    def add_text(self, role: str, content: str) -> None:
        self.add({"role": role, "content": content})


Standard = Conversation | Plain


@dataclass
class Seen:
    """What the rows held, for the first lines of a run."""

    formats: set[str] = field(default_factory=set)
    unused_columns: set[str] = field(default_factory=set)
    other_keys: set[str] = field(default_factory=set)  # Of turns.


class Columns:
    """Which of a row's columns is which. Their case, and spaces around them, do not matter."""

    def __init__(self, renamed: dict[str, str], formats: dict[str, Any]) -> None:
        self.renamed = renamed
        self.formats = formats

    def ours(self, names: tuple[str, ...]) -> dict[str, str]:
        """For each of our names, the row's column."""
        found = {name.strip().lower(): name for name in names}
        found |= {name: name for name in names}  # An exact name comes first.
        chosen = {}
        for ours, theirs in self.renamed.items():
            chosen[ours] = found.get(theirs) or found.get(theirs.strip().lower(), "")
        others = {ours: name for ours, name in found.items() if name not in chosen.values()}
        return {ours: name for ours, name in (others | chosen).items() if name}

    def match(self, names: tuple[str, ...]) -> tuple[str | None, dict[str, str]]:
        """The format, and the columns that it uses. One that --columns names comes first."""
        columns = self.ours(names)
        wanted = {ours for ours, theirs in self.renamed.items() if theirs}
        for kind, (needed, optional) in self.formats.items():
            known = [*needed, *optional, *MARKS]
            if {*needed, *wanted} <= columns.keys() and wanted <= set(known):
                return kind, {ours: columns[ours] for ours in known if ours in columns}
        return None, {}

    def is_turn(self, value: Any) -> bool:
        has_role = isinstance(value, dict) and ("role" in value or "from" in value)
        return has_role and self.match(tuple(value))[0] is None


def yes_or_no(value: Any) -> bool | None:
    return ANSWERS.get(str(value).strip().lower())


def values_of(row: Any, columns: Columns, seen: Seen) -> dict[str, Any] | None:
    """The row under our names, or None if it is marked as not to be learned."""
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise UsageError(f"it should be an object, and is {row!r:.60}")
    kind, used = columns.match(tuple(row))
    if columns.formats is FORMATS["finetune"]:
        require_no_preferences(row, columns, kind)
    if kind is None:
        known = "; ".join(" and ".join(needed) for needed, _ in columns.formats.values())
        reply = "chosen" if columns.formats is FORMATS["dpo"] else "output"
        if columns.renamed:
            known += f". No format has all of --columns {[*columns.renamed.values()]} in it"
        raise UsageError(
            f"it has the columns {[*row]}, and needs one of these: {known}. Say which is which, "
            f"as in --columns instruction=question {reply}=answer"
        )
    for ours, name in used.items():
        alike = [other for other in row if other.strip().lower() == name.strip().lower()]
        if len(alike) > 1 and name != columns.renamed.get(ours, ours):
            raise UsageError(f"it has the columns {alike}. Say which is meant, with --columns")
    values = {ours: row[name] for ours, name in used.items()}
    marks = {ours: yes_or_no(values[ours]) for ours in MARKS if ours in values}
    unused = row.keys() - used.values()
    unused |= {used[ours] for ours, answer in marks.items() if answer is None}
    seen.unused_columns |= {name for name in unused if row[name] not in (None, "")}
    seen.formats.add(kind)

    return None if False in marks.values() else values


def standard_of(values: dict[str, Any], seen: Seen) -> Standard:
    if "text" in values:
        return Plain("", as_text(values["text"], "text"))
    if "prompt" in values and not isinstance(values["prompt"], list):
        seen.unused_columns |= {name for name in ("system", *TOOLS) if values.get(name)}
        return Plain(
            as_text(values["prompt"], "prompt"), as_text(values["completion"], "completion")
        )
    return conversation_of(values, seen)


def require_no_preferences(row: dict[str, Any], columns: Columns, kind: str | None) -> None:
    """Such data holds bad replies too. Outside KTO's own format, a label of 0 is a class."""
    names = columns.ours(tuple(row))
    if kind is None and {"chosen", "rejected"} <= names.keys():
        raise UsageError(
            "it is a preference pair, which dpo.py trains on. To learn only the chosen replies "
            "here, say which column has them, as in --columns messages=chosen or completion=chosen"
        )
    for ours, name in names.items():
        if ours not in ("label", "kto_tag") or kind in ("text", None):
            continue
        label = str(row[name]).strip().lower()
        if label == "false" or (kind == "prompt and completion" and yes_or_no(label) is False):
            raise UsageError(
                f"its {name} is {label}, which marks a bad reply. To learn only the good ones, give"
                f" --columns train={name}. If it means something else, give --columns {ours}="
            )


def conversation_of(row: dict[str, Any], seen: Seen) -> Conversation:
    given = {name: value for name, value in row.items() if value not in (None, "")}
    conversation = Conversation()
    if "system" in given:
        conversation.add_text("system", as_text(row["system"], "system"))
    if "instruction" in row:
        for pair in listed(given.get("history", []), "history", list):
            if len(pair) != 2:
                raise UsageError(f"history should hold pairs of texts, and holds {pair!r:.60}")
            conversation.add_text("user", as_text(pair[0], "history"))
            conversation.add_text("assistant", as_text(pair[1], "history"))
        parts = ["instruction", *(name for name in ("input", "context") if name in given)]
        conversation.add_text("user", "\n\n".join(as_text(row[name], name) for name in parts))
        for reply in row.keys() & {"output", "response"}:
            conversation.add_text("assistant", as_text(row[reply], reply))
    for name in ("prompt", "completion", "messages", "conversations"):
        if name in row:
            for turn in listed(row[name], name):
                add_turn(conversation, turn, name != "prompt", seen)

    tools = listed(given.get("tools", []), "tools")
    for function in listed(given.get("functions", []), "functions"):
        tools.append({"type": "function", "function": function})
    conversation.tools = tools or None
    conversation.settings = an_object(given.get("chat_template_kwargs", {}), "chat_template_kwargs")
    return conversation


def as_turns(value: Any) -> list[dict[str, Any]]:
    """A turn or a list of them, which a table may hold as JSON. Text gives an empty list."""
    with contextlib.suppress(UsageError):
        turns = parsed(value, "")
        turns = turns if isinstance(turns, list) else [turns]
        if not isinstance(value, str) or all(map(is_known_turn, turns)):
            return turns if all(isinstance(turn, dict) for turn in turns) else []
    return []


def is_known_turn(turn: Any) -> bool:
    """A reply may itself be JSON, such as {"from": "London", "to": "Paris"}."""
    if not isinstance(turn, dict) or not turn.keys() & {"content", "value", "tool_calls"}:
        return False
    return str(turn.get("role", turn.get("from"))).lower() in {*KNOWN_ROLES, *ROLES}


def listed(value: Any, name: str, kind: type = dict) -> list[Any]:
    items = parsed(value, name)
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        of_what = "objects" if kind is dict else "lists"
        raise UsageError(f"{name} should be a list of {of_what}, and is {value!r:.60}")
    return list(items)


def an_object(value: Any, name: str) -> dict[str, Any]:
    value = parsed(value, name)
    if not isinstance(value, dict):
        raise UsageError(f"{name} should be an object, and is {value!r:.60}")
    return value


def add_turn(conversation: Conversation, turn: dict, is_learned: bool, seen: Seen) -> None:
    turn = {key: value for key, value in turn.items() if value is not None}
    speaker = str(turn.pop("role" if "role" in turn else "from", None)).strip().lower()
    role = ROLES.get(speaker, speaker)
    if role not in KNOWN_ROLES:
        raise UsageError(f"a turn has the role {speaker!r}. Use system, user, assistant or tool")
    content = turn.pop("content" if "content" in turn else "value", None)

    calls = listed(turn.pop("tool_calls", []), "tool_calls")
    functions = turn.pop("function_call", [])  # OpenAI's older name.
    if speaker == "function_call":  # ShareGPT's.
        functions = parsed(content, "a function_call turn")
        content = None
    for function in functions if isinstance(functions, list) else [functions]:
        calls.append({"type": "function", "function": function})
    if calls:
        turn["tool_calls"] = [standard_call(call) for call in calls]
    for key in filter(turn.get, REASONING):
        turn[key] = as_text(turn[key], key)
    if content is None and turn.keys() & {"tool_calls", *REASONING}:
        content = ""

    marks = {key: yes_or_no(turn.get(key)) for key in (*MARKS, "label")}
    marks["masked"] = {True: False, False: True, None: None}[yes_or_no(turn.get("masked"))]
    is_learned = is_learned and False not in marks.values()
    known = TURN_KEYS | {key for key, answer in marks.items() if answer is not None}
    seen.other_keys |= turn.keys() - known - ({"name"} if role == "tool" else set())

    previous = conversation.messages[-1] if conversation.messages else {}
    was_learned = len(conversation.messages) - 1 in conversation.replies[-1:]
    if speaker == "function_call" and previous.get("role") == role and was_learned == is_learned:
        # ShareGPT gives each of a reply's calls a turn. The model must not stop between them.
        previous["tool_calls"] = previous.get("tool_calls", []) + turn.get("tool_calls", [])
    else:
        conversation.add({"role": role, "content": content_text(content, role), **turn}, is_learned)


def content_text(content: Any, role: str) -> str:
    if isinstance(content, list) and content and all(map(is_text_part, content)):
        return "".join(part["text"] for part in content)
    if isinstance(content, list | dict) and role in ("tool", "ipython"):
        return as_json(content)
    return as_text(content, "a turn's content")


def is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)


def standard_call(call: dict[str, Any]) -> dict[str, Any]:
    if "function" in call:
        return call | {"function": standard_call(an_object(call["function"], "a call"))}
    written = call.get("arguments")
    if not isinstance(written, str):
        return call
    arguments = Arguments(an_object(written.strip() or "{}", "a call's arguments"))
    arguments.written = written
    return call | {"arguments": arguments}
