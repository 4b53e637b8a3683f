"""With real chat templates, llm_finetune learns all of a reply, and nothing else."""

import json

import pytest

from harness.finetuning import (
    TEMPLATE,
    chats,
    learned,
    real_template,
    refusal,
    run_many,
    succeeded,
    trained_sequences,
    turn,
    write_model,
    write_rows,
    write_tokenizer,
)


def call(arguments):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}}


def written_call(arguments):
    """As Qwen writes it."""
    return f'<tool_call>\n{{"name": "add", "arguments": {arguments}}}\n</tool_call>'


def answered(*replies, **columns):
    """A row in which each reply follows a question."""
    return {"messages": [each for reply in replies for each in (QUESTION, reply)], **columns}


def sharegpt(*turns):
    return {"conversations": [{"from": who, "value": value} for who, value in turns]}


QUESTION = turn("user", "Q")
ANSWER = turn("assistant", "A")
CHAT = [turn("system", "Be brief."), turn("user", "Q1"), turn("assistant", "A1")]
CHAT += [turn("user", "Q2"), turn("assistant", "A2")]
CALLING = turn("assistant", None, tool_calls=[call('{"a": 1}')])
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
WITH_TOOLS = {"messages": [QUESTION, CALLING, turn("tool", {"sum": 4}), ANSWER], "tools": [TOOL]}
EXACT = '{"z": "2026-03-10", "whole": 2, "none": null, "long": 0.12345678901234, "a": [1, "b"]}'
ONE, TWO = (json.dumps(call({"a": number})["function"]) for number in (1, 2))
BOTH_CALLS = written_call('{"a": 1}') + "\n" + written_call('{"a": 2}') + "<|im_end|>"
THOUGHT = "<think>\nHmm.\n</think>\n\nA"
BAD_REPLY = {"prompt": [QUESTION], "completion": [turn("assistant", "Bad")], "label": False}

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
OWN_TEMPLATES = {
    "plain": TEMPLATE,
    # Like Mistral v0.3's, it writes the system message only in a user turn that comes last.
    "system last": (
        "{% for m in messages if m.role != 'system' %}<|turn|>{% if m.role == 'user' and loop.last "
        "and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}"
        "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>{% endif %}"
    ),
    "no end": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    "other prompt": TEMPLATE.replace("assistant\n", "assistant\nWell"),
    "cuts": TEMPLATE.replace("m.content", "m.content[:20]"),
}
# Each case's template, its rows, and what is learned.
LEARNED = {
    "tools": ("qwen2_5", [WITH_TOOLS], [written_call('{"a": 1}') + "<|im_end|>", "A<|im_end|>"]),
    "exact arguments": (
        "qwen2_5",
        [
            answered(turn("assistant", "", tool_calls=[call(arguments)]))
            for arguments in (json.loads(EXACT), EXACT, {"whole": 2.5})
        ],
        [written_call(text) + "<|im_end|>" for text in (EXACT, EXACT, '{"whole": 2.5}')],
    ),
    "older call": (
        "qwen2_5",
        [answered(turn("assistant", "Wait.", function_call=json.loads(ONE)))],
        ["Wait.\n" + written_call('{"a": 1}') + "<|im_end|>"],
    ),
    "two calls": (
        "qwen2_5",
        [
            sharegpt(("human", "Q"), ("function_call", ONE), ("function_call", TWO)),
            sharegpt(("human", "Q"), ("function_call", f"[{ONE}, {TWO}]")),
        ],
        [BOTH_CALLS, BOTH_CALLS],
    ),
    "no calls": ("llama3_1", [answered(ANSWER | {"tool_calls": []})], ["A<|eot_id|>"]),
    "reasoning": (
        "qwen3",
        [answered(ANSWER | {key: "Hmm."}) for key in ("reasoning_content", "reasoning", "thinking")]
        + [answered(turn("assistant", THOUGHT), turn("assistant", THOUGHT))],
        [THOUGHT + "<|im_end|>"] * 5,
    ),
    "no thinking": (
        "qwen3",
        [answered(ANSWER, chat_template_kwargs={"enable_thinking": False})],
        ["A<|im_end|>"],
    ),
    "thinks first": ("qwen3_thinking_2507", [answered(ANSWER)], ["\n</think>\n\nA<|im_end|>"]),
    "system last": ("system last", [{"messages": CHAT}], ["A1<|end|>", "A2<|end|>"]),
    "marked turns": (
        "plain",
        [
            answered(turn("assistant", "Bad", **mark), ANSWER)
            for mark in ({"weight": 0}, {"train": False}, {"training": "no"}, {"loss": False})
        ],
        ["A<|end|>"] * 4,
    ),
    "marked rows": (
        "plain",
        [answered(turn("assistant", "Bad"), train=False), answered(ANSWER, train=True)],
        ["A<|end|>"],
    ),
    "other keys": (
        "plain",
        [answered(ANSWER | {"id": 1, "meta": {"by": "x"}}, ANSWER | {"id": 2}, label="refund")],
        ["A<|end|>"] * 2,
    ),
}
REFUSED = {
    "no tools": ("smollm2", WITH_TOOLS, "ignores tools"),
    "no system": ("gemma", {"messages": CHAT}, "System role not supported"),
    "lost text": ("llama3_1", answered(CALLING | {"content": "Wait."}), "leaves 'Wait.' out"),
    "lost call": ("smollm2", answered(CALLING), "out of the tool call of turn 2"),
    "lost reasoning": ("qwen2_5", answered(ANSWER | {"reasoning": "Hmm."}), "leaves 'Hmm.' out"),
    "lost thought": ("deepseekv3_v2", answered(turn("assistant", THOUGHT)), "leaves 'Hmm.' out"),
    "lost end": ("cuts", answered(turn("assistant", "A reply of some length")), "out of the"),
    "bad reply": ("plain", BAD_REPLY, "marks a bad reply"),
    "no end": ("no end", answered(ANSWER), "special token"),
    "other prompt": ("other prompt", answered(ANSWER), "cannot be told apart"),
}


@pytest.fixture(scope="module")
def shown(launch_once):
    """What --show prints for each case, from one launch."""
    home = launch_once.directory
    cases = {name: (name, [{"messages": CHAT}]) for name in TEMPLATES}
    cases |= {name: (template, rows) for name, (template, rows, _) in LEARNED.items()}
    cases |= {name: (template, [row]) for name, (template, row, _) in REFUSED.items()}
    cases["arguments as text"] = ("deepseekv3_v2", LEARNED["exact arguments"][1][:2])
    cases["unlisted tools"] = ("deepseekv3_v2", [WITH_TOOLS])
    cases["good replies"] = (
        "plain",
        [BAD_REPLY, BAD_REPLY | {"completion": [ANSWER], "label": True}],
    )
    runs = {}
    for name, (template, rows) in cases.items():
        if template in OWN_TEMPLATES:
            model = write_tokenizer(home / template, OWN_TEMPLATES[template])
        else:
            model = real_template(home, template, TEMPLATES.get(template, ["</s>"])[0])
        data = write_rows(home / f"{name}.jsonl", rows)
        runs[name] = ["--show", 9, "--model", model, "--data", data]
    runs["good replies"] += ["--columns", "train=label"]
    return run_many(launch_once, 1, runs)


def test_real_templates(shown):
    for name, (_, reply) in TEMPLATES.items():
        assert learned(shown[name]) == [reply.format("A1"), reply.format("A2")], shown[name]
        assert "Be brief." in shown[name]
    assert "Today Date: 01 Jan 2026" in shown["llama3_2"]  # On any day, so that a run can resume.


def test_all_of_a_reply_is_learned_unless_it_is_marked(shown):
    for name, (_, _, expected) in LEARNED.items():
        assert learned(shown[name]) == expected, shown[name]
    from_object, from_text = learned(shown["arguments as text"])
    assert from_object == from_text and f"```json\n{EXACT}\n```" in from_text
    assert len(learned(shown["unlisted tools"])) == 2
    assert "without the columns tools" in shown["unlisted tools"]
    assert "Adds." in shown["tools"] and '{"sum": 4}' in shown["tools"]
    assert "Be brief. Q1" in shown["system last"] and "Be brief. Q2" in shown["system last"]
    assert shown["other keys"].count("turns also have id, meta") == 1
    assert learned(shown["good replies"]) == ["A<|end|>"]


def test_a_row_that_would_lose_something_is_refused(shown):
    for name, (_, _, words) in REFUSED.items():
        assert words in refusal(shown[name]) and "row 1 of" in refusal(shown[name])


def test_a_prompt_has_the_tokens_that_it_will_have_in_use(launch, tmp_path):
    """The tokenizer adds a start token, and has one token for two line breaks."""
    from transformers import AutoTokenizer

    messages = [*CHAT[:2], turn("assistant", "\nA1"), *CHAT[3:]]
    words = ["--data", write_rows(tmp_path / "chat.jsonl", [{"messages": messages}])]
    words += ["--test_data", write_rows(tmp_path / "test.jsonl", chats(1)), "--steps", 1]
    runs = {}
    for name in ("qwen2_5", "qwen3", "qwen3_5_think", "llama3", "gemma3", "mistral"):
        write_model(tmp_path / name, "llama", vocab_size=300)
        model = real_template(tmp_path, name, merges=[("Ċ", "Ċ")])
        runs[f"{name}-run"] = [*words, "--model", model]
    logs = run_many(launch, 1, runs)

    for name, log in logs.items():
        succeeded(log)
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / name / "model")
        prompts = [
            tokens[:place]
            for tokens, labels in trained_sequences(tmp_path / name)
            for place in range(1, len(tokens))
            if labels[place - 1] == -100 != labels[place]
        ]
        in_use = tokenizer.apply_chat_template(
            [messages[:2], messages[:4]], add_generation_prompt=True
        )
        assert prompts == in_use["input_ids"], name
