"""llm_finetune reads data as it comes, and learns the right tokens with real chat templates."""

import gzip
import importlib.util
import json
import re
from pathlib import Path

import pytest

from harness.finetuning import TEMPLATE, run_many, write_rows, write_tokenizer


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


CHAT = [turn("system", "Be brief."), turn("user", "Q1"), turn("assistant", "A1")]
CHAT += [turn("user", "Q2"), turn("assistant", "A2")]
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
WITH_TOOLS = [turn("user", "Q1"), turn("assistant", None, tool_calls=[CALL]), turn("tool", "R")]
WITH_TOOLS += [turn("assistant", "A1")]
# Each of TRL's copies of a real template: the tokenizer's end token, and a reply's learned text.
TEMPLATES = {
    "llama3": ("<|end_of_text|>", "{}<|eot_id|>"),
    "llama3_1": ("<|eot_id|>", "{}<|eot_id|>"),
    "llama3_2": ("<|eot_id|>", "{}<|eot_id|>"),
    "qwen2_5": ("<|endoftext|>", "{}<|im_end|>"),
    "qwen3": ("<|im_end|>", "<think>\n\n</think>\n\n{}<|im_end|>"),
    "gemma3": ("<eos>", "{}<end_of_turn>"),
    "mistral_v2": ("</s>", " {}</s>"),
    "mistral": ("</s>", " {}</s>"),
    "phi3": ("<|endoftext|>", "{}<|end|>"),
    "phi4": ("<|im_end|>", "{}<|im_end|>"),
    "smollm2": ("<|im_end|>", "{}<|im_end|>"),
}
# Like Mistral v0.3's, it writes the system message only in a user turn that comes last.
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}<|turn|>{% if m.role == 'user' and loop.last "
    "and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>{% endif %}"
)
MARKER = re.compile(r"<\|\w+\|>|<\w+_of_turn>|</?think>|\[/?INST\]")


def real_template(directory, name, eos="</s>"):
    package = Path(importlib.util.find_spec("trl").origin).parent
    template = (package / f"chat_templates/{name}.jinja").read_text()
    return write_tokenizer(directory / name, template, sorted(set(MARKER.findall(template))), eos)


def learned(log):
    assert log.endswith("status 0\n"), log
    return re.findall("⟦(.*?)⟧", log.partition("--- row")[2], re.DOTALL)


def refusal(log):
    errors = re.findall("^error: .*", log, re.MULTILINE)
    assert len(errors) == 1 and log.endswith("status 1\n") and "Traceback" not in log, log
    return errors[0]


def test_real_templates(launch, tmp_path):
    chat = ["--show", 1, "--data", write_rows(tmp_path / "chat.jsonl", [{"messages": CHAT}])]
    rows = [{"messages": WITH_TOOLS, "tools": [TOOL]}]
    tools = ["--show", 1, "--data", write_rows(tmp_path / "tools.jsonl", rows)]
    runs = {
        name: [*chat, "--model", real_template(tmp_path, name, eos)]
        for name, (eos, _) in TEMPLATES.items()
    }
    runs["tools"] = [*tools, "--model", tmp_path / "qwen2_5"]
    runs["no tools"] = [*tools, "--model", tmp_path / "smollm2"]
    runs["no system"] = [*chat, "--model", real_template(tmp_path, "gemma")]
    runs["thinks first"] = [*chat, "--model", real_template(tmp_path, "qwen3_thinking_2507")]
    runs["system last"] = [*chat, "--model", write_tokenizer(tmp_path / "last", SYSTEM_LAST)]
    replies = {
        "no calls": turn("assistant", "A1", tool_calls=[]),
        "text and call": turn("assistant", "I will add.", tool_calls=[CALL]),
        "reasoning": turn("assistant", "A1", reasoning_content="Hmm."),
    }
    for name, reply in replies.items():
        data = write_rows(tmp_path / f"{name}.jsonl", [{"messages": [CHAT[1], reply]}])
        runs[name] = ["--show", 1, "--data", data, "--model", tmp_path / "llama3_1"]
    logs = run_many(launch, 1, runs)

    for name, (_, reply) in TEMPLATES.items():
        assert learned(logs[name]) == [reply.format("A1"), reply.format("A2")], logs[name]
        sequences = logs[name].partition("chat.jsonl\n<s>")[2].split("\n<s>")
        assert all("<s>" not in text and "Be brief." in text for text in sequences), logs[name]
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert learned(logs["tools"]) == [call, "A1<|im_end|>"] and "Adds." in logs["tools"]
    assert "ignores tools" in refusal(logs["no tools"])
    assert "System role not supported" in refusal(logs["no system"])
    assert learned(logs["thinks first"])[-1] == "\n</think>\n\nA2<|im_end|>"
    assert "Today Date: 01 Jan 2026" in logs["llama3_2"]  # On any day, so that a run can resume.
    assert learned(logs["system last"]) == ["A1<|end|>", "A2<|end|>"]
    assert "Be brief. Q1" in logs["system last"] and "Be brief. Q2" in logs["system last"]
    assert learned(logs["no calls"]) == ["A1<|eot_id|>"]
    assert "ignores the content" in refusal(logs["text and call"])
    assert "ignores the reasoning_content" in refusal(logs["reasoning"])


@pytest.fixture(scope="module")
def read(launch_once):
    """Each case's output, from one launch."""
    import pyarrow
    import pyarrow.parquet

    home = launch_once.directory
    model = write_tokenizer(home / "tokenizer")
    pair = [turn("user", "Q"), turn("assistant", "A")]
    alpaca = {"instruction": "Q", "input": "more", "output": "A"}
    rows = {
        "messages": {"messages": pair, "id": 7},
        "sharegpt": {
            "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
        },
        "alpaca": alpaca,
        "dolly": {"instruction": "Q", "context": "", "response": "A", "category": "x"},
        "lists": {"prompt": [*CHAT[1:3], pair[0]], "completion": pair[1:]},
        "weight": {"messages": [pair[0], turn("assistant", "B", weight=0), *pair]},
        "strings": {"prompt": "2+2=", "completion": "4</s>"},
        "text": {"text": "<s>Plain"},
        "other": {"question": "Q", "answer": "A"},
        "role": {"messages": [turn("user", "Q"), turn("bot", "A")]},
        "null": {"instruction": "Q", "output": None},
    }
    runs = {
        name: ["--data", write_rows(home / f"{name}.jsonl", [row])] for name, row in rows.items()
    }
    (home / "many [1]").mkdir()
    files = {
        "many [1]/array.json": json.dumps([alpaca], indent=2).encode(),
        "many [1]/lines.jsonl.gz": gzip.compress(json.dumps(alpaca).encode()),
        "many [1]/excel.csv": '\ufeffinstruction,output\r\n"Q,\nR",007\r\nQ,None\r\n'.encode(),
        "many [1]/README.md": b"Not data.",
        "broken.jsonl": b'{"text": "a"}\n{"text": \n',
        "empty.jsonl": b"",
        "latin.csv": "text\ncafé\n".encode("latin-1"),
        "comma.csv": b"instruction,output\nQ,A, B\nQ,A\n",
        "header.csv": b"instruction,output\n",
        "semicolons.csv": b'instruction;output\n"Q, R";A\n',
        "short.csv": b"instruction,output\nQ,A\nQ\n",
        "quote.tsv": b'instruction\toutput\n"Q\tA\nQ\tA\nQ\tsay "A"\n',
        "mixed.jsonl": b'{"text": "1.50"}\n{"text": 2}\n',
        "long.csv": b"instruction,output,notes\nQ,A," + b"x" * 200_000,
        "plain.jinja": b"{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
        "odd.jinja": TEMPLATE.replace("assistant\n", "assistant\nWell").encode(),
    }
    for name, content in files.items():
        (home / name).write_bytes(content)
    table = pyarrow.Table.from_pylist([{"messages": pair}])
    pyarrow.parquet.write_table(table, home / "many [1]/table.parquet")
    (home / "splits").mkdir()
    for name in ("train", "test"):
        write_rows(home / f"splits/{name}.jsonl", [alpaca])
    runs |= {
        "columns": [*runs["other"], "--columns", "instruction=question", "output=answer"],
        "directory": ["--data", home / "many [1]"],
        "pattern": ["--data", "splits/*.jsonl", "--data", "text.jsonl"],
        "splits": ["--data", "splits"],
        "missing": ["--data", "missing.jsonl"],
        "no end": [*runs["messages"], "--chat_template", "plain.jinja"],
        "other prompt": [*runs["messages"], "--chat_template", "odd.jinja"],
    }
    runs |= {name: ["--data", name] for name in files if name in READ | REFUSED}
    return run_many(
        launch_once,
        1,
        {name: ["--model", model, "--show", 9, *words] for name, words in runs.items()},
    )


READ = {
    "messages": (["A<|end|>"], "without the columns id"),
    "sharegpt": (["A<|end|>"], "<s><|turn|>user\nQ<|end|>"),
    "alpaca": (["A<|end|>"], "Q\n\nmore<|end|>"),
    "dolly": (["A<|end|>"], "without the columns category"),
    "lists": (["A<|end|>"], "A1<|end|>"),
    "weight": (["A<|end|>"], "B<|end|>"),
    "strings": (["4</s>"], "\n<s>2+2=⟦"),
    "text": (["Plain</s>"], "\n<s>⟦"),
    "columns": (["A<|end|>"], "user\nQ<|end|>"),
    "directory": ([f"{reply}<|end|>" for reply in ("A", "007", "None", "A", "A")], "README.md"),
    "pattern": (["A<|end|>", "A<|end|>", "Plain</s>"], "3 rows"),
    "long.csv": (["A<|end|>"], "without the columns notes"),
}
REFUSED = {
    "other": "['question', 'answer']",
    "role": "row 1 of",
    "null": "output should be text",
    "splits": "looks like held-out data",
    "missing": "no data at missing.jsonl",
    "broken.jsonl": "cannot read broken.jsonl",
    "empty.jsonl": "cannot read empty.jsonl",
    "latin.csv": "utf-8",
    "comma.csv": "Expected 2 fields in line 2",
    "header.csv": "no rows",
    "semicolons.csv": "separated by commas",
    "short.csv": "row 2 of short.csv",
    "quote.tsv": "cannot read quote.tsv",
    "mixed.jsonl": "mixes types",
    "no end": "special token",
    "other prompt": "cannot be told apart",
}


def test_each_format_is_read_and_the_rest_is_refused(read):
    for name, (replies, words) in READ.items():
        assert learned(read[name]) == replies and words in read[name], read[name]

    for name, words in REFUSED.items():
        assert words in refusal(read[name])
