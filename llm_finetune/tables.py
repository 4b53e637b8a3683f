"""Read the user's files with `datasets`, and bring each row into one of two shapes.

A row becomes a conversation, {"messages", "tools", "first_learned"}, or a plain text,
{"prompt", "completion"}.
"""

import csv
import glob
import json
import re
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset
from job import UsageError, say

READERS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
}
COMPRESSED = {".gz", ".bz2", ".xz", ".zst", ".zip"}
HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])")
# In order of preference: the columns that each format needs, and those that it may have.
FORMATS = {
    "messages": (["messages"], ["tools", "system"]),
    "ShareGPT": (["conversations"], ["tools", "system"]),
    "Alpaca": (["instruction", "output"], ["input", "system"]),
    "Dolly": (["instruction", "response"], ["context", "system"]),
    "prompt and completion": (["prompt", "completion"], ["tools"]),
    "text": (["text"], []),
}
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}


def reader_for(path: Path) -> str | None:
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in COMPRESSED]
    return READERS.get(suffixes[-1]) if suffixes else None


def find_files(source: str) -> list[Path]:
    """The files that a path, a directory or a pattern names."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        return sorted(Path(name) for name in glob.glob(str(path), recursive=True))
    found = sorted(Path(name) for name in glob.glob(f"{glob.escape(str(path))}/**", recursive=True))
    files = [file for file in found if file.is_file() and reader_for(file)]
    if others := [file.name for file in found if file.is_file() and file not in files]:
        say(f"note: {len(others)} files of {source} are not data, such as {others[0]}.")
    held_out = [file for file in files if HELD_OUT_NAME.search(str(file.relative_to(path)).lower())]
    if 0 < len(held_out) < len(files):
        raise UsageError(
            f"{held_out[0]} looks like held-out data. Name the training files with --data, and "
            "the others with --test_data."
        )
    return files


def read_file(path: Path) -> Dataset:
    reader = reader_for(path)
    if reader is None:
        raise UsageError(f"its name should end in one of {', '.join(READERS)}")
    if path.stat().st_size == 0:
        raise UsageError("it is empty")
    name = glob.escape(str(path.absolute()))
    if reader == "json":
        return Dataset.from_json(name)
    if reader == "parquet":
        return Dataset.from_parquet(name)
    if reader == "text":
        return Dataset.from_text(name, encoding="utf-8-sig")
    # Every cell stays text. Otherwise 007 would become 7, and "None" an empty cell.
    options: dict[str, Any] = {"sep": "\t" if reader == "tsv" else ",", "na_filter": False}
    # With this engine, and the header read as a row, a stray quote or comma is an error.
    options |= {"engine": "python", "header": None}
    csv.field_size_limit(2**31 - 1)
    columns = [str(cell) for cell in Dataset.from_csv(name, nrows=1, **options)[0].values()]
    as_text = datasets.Features({column: datasets.Value("string") for column in columns})
    table = Dataset.from_csv(name, names=columns, features=as_text, **options)
    if len(table) == 1:
        raise UsageError("it has a header and no rows")
    return table.skip(1)


def read_from_hub(source: str, held_out: bool) -> Dataset:
    """NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."""
    name, *parts = source.split(":")
    split = parts.pop() if parts else "test" if held_out else "train"
    return datasets.load_dataset(name, *parts, split=split)


def read(sources: list[str], renamed: dict[str, str], held_out: bool) -> dict[str, Dataset]:
    """A table for each file, by its name, with only the columns of its format."""
    places: list[Path | str] = []
    for source in sources:
        files = find_files(source)
        is_on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", source) and not reader_for(
            Path(source)
        )
        if not files and (not is_on_hub or Path(source).parent.exists()):
            raise UsageError(
                f"there is no data at {source}. Give files, a directory or OWNER/NAME."
            )
        places.extend(files or [source])

    tables = {}
    notes = []
    for place in places:
        try:
            table = read_file(place) if isinstance(place, Path) else read_from_hub(place, held_out)
        except Exception as error:  # Each of the library's readers has its own kinds.
            cause = str(error.__cause__ or error) or "it is empty"
            raise UsageError(
                f"cannot read {place}: {cause}. Mend or convert it. Text must be UTF-8, and a "
                ".csv must be separated by commas."
            ) from error
        tables[str(place)], note = select_columns(table, renamed, str(place))
        notes.append(note)
    rows = sum(len(table) for table in tables.values())
    say(f"{rows:,} rows of {', '.join(sources)}, read as {' and as '.join(dict.fromkeys(notes))}")
    return tables


def select_columns(table: Dataset, renamed: dict[str, str], name: str) -> tuple[Dataset, str]:
    found = table.column_names
    if missing := [column for column in renamed.values() if column not in found]:
        raise UsageError(f"{name} has no column {missing[0]!r}. Its columns are {found}.")
    # For each of our names, the file's column. A format that --columns names comes first.
    columns = {column: column for column in found if column not in renamed.values()} | renamed
    for kind, (needed, optional) in FORMATS.items():
        if set(needed) <= columns.keys() and renamed.keys() <= {*needed, *optional}:
            used = {columns[ours]: ours for ours in needed + optional if ours in columns}
            unused = [column for column in found if column not in used]
            note = f"{kind}, without the columns {', '.join(unused)}" if unused else kind
            require_one_type(table, used, name)
            return table.select_columns(list(used)).rename_columns(used), note
    known = "; ".join(" and ".join(needed) for needed, _ in FORMATS.values())
    raise UsageError(
        f"{name} has the columns {found}, and needs one of these: {known}. Say which is which, "
        "as in --columns instruction=question output=answer."
    )


def require_one_type(table: Dataset, used: dict[str, str], name: str) -> None:
    """In a mixed column, `datasets` parses every string as JSON, so that "1.50" becomes 1.5."""
    for column, ours in used.items():
        if isinstance(table.features[column], datasets.Json) and ours != "tools":
            raise UsageError(
                f"the column {column!r} of {name} mixes types, such as text and numbers. Put "
                "every number in quotes."
            )


def standard_row(row: dict[str, Any]) -> dict[str, Any]:
    if "text" in row:
        return {"prompt": "", "completion": text(row, "text")}
    if "prompt" in row and not isinstance(row["prompt"], list):
        return {"prompt": text(row, "prompt"), "completion": text(row, "completion")}

    messages = []
    if row.get("system"):
        messages.append({"role": "system", "content": text(row, "system")})
    first_learned = 0
    if "instruction" in row:
        extras = [text(row, column) for column in ("input", "context") if row.get(column)]
        reply = text(row, "output" if "output" in row else "response")
        messages.append(
            {"role": "user", "content": "\n\n".join([text(row, "instruction"), *extras])}
        )
        messages.append({"role": "assistant", "content": reply})
    elif "prompt" in row:
        messages += turns(row, "prompt")
        first_learned = len(messages)
        messages += turns(row, "completion")
    else:
        messages += turns(row, "messages" if "messages" in row else "conversations")
    tools = listed(row, "tools") if row.get("tools") else None
    return {"messages": messages, "tools": tools, "first_learned": first_learned}


def text(row: dict[str, Any], column: str) -> str:
    if type(row[column]) not in (str, int):
        raise UsageError(f"{column} should be text, and is {row[column]!r:.60}")
    return str(row[column])


def listed(row: dict[str, Any], column: str) -> list[dict[str, Any]]:
    """A list of objects. A CSV holds it as JSON."""
    value = json.loads(row[column]) if isinstance(row[column], str) else row[column]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UsageError(f"{column} should be a list of objects, and is {value!r:.60}")
    return without_nulls(value)


def without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all the others, as nulls that templates print."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def turns(row: dict[str, Any], column: str) -> list[dict[str, Any]]:
    messages = []
    for turn in listed(row, column):
        if not turn.get("tool_calls"):  # Servers log an empty list for an ordinary reply.
            turn.pop("tool_calls", None)
        role = turn.pop("role", None) or turn.pop("from", None)
        content = turn.pop("content", turn.pop("value", "" if "tool_calls" in turn else None))
        if isinstance(content, list) and all(part.get("type") == "text" for part in content):
            content = "".join(part["text"] for part in content)
        if role == "function_call":  # ShareGPT's name for a reply that calls a tool.
            turn["tool_calls"] = [{"type": "function", "function": json.loads(content)}]
            role = "assistant"
            content = ""
        role = ROLES.get(role, role)
        if role not in KNOWN_ROLES:
            raise UsageError(f"a turn has the role {role!r}. Use system, user, assistant or tool")
        if not isinstance(content, str):
            raise UsageError(f"a turn's content should be text, and is {content!r:.60}")
        for call in turn.get("tool_calls", []):
            function = call.get("function", call)
            if isinstance(function.get("arguments"), str):  # Templates expect an object.
                function["arguments"] = json.loads(function["arguments"])
        messages.append({"role": role, "content": content} | turn)
    return messages
