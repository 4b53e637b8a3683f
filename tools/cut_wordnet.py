"""Cut the shipped text, table and chat samples from Debian's wordnet-base package.

python tools/cut_wordnet.py
"""

import argparse
import csv
import json
import random
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEXT_BYTES = 200_000
ROWS_FOR_EACH_TOPIC = 400
CHATS = 1000
PAIRS = 600
# WordNet's numbers for some of the files that its nouns are sorted into.
TOPICS = {
    5: "animal",
    6: "artifact",
    8: "body",
    10: "communication",
    13: "food",
    14: "group",
    15: "location",
    18: "person",
    20: "plant",
    21: "possession",
    27: "substance",
    28: "time",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/wordnet"))
    source = parser.parse_args().source
    files = [
        (source / f"data.{kind}").read_text().splitlines()
        for kind in ("noun", "verb", "adj", "adv")
    ]
    notice = "".join(
        re.sub(r"^ +\d+ ?", "", line).rstrip() + "\n" for line in files[0] if line.startswith(" ")
    )
    entries = [
        (int(line.split()[1]), line.split("|", 1)[1])
        for file in files
        for line in file
        if line[0] != " "
    ]
    chance = random.Random(0)

    quoted = {
        sentence.strip() for _, gloss in entries for sentence in re.findall(r'; "([^"]+)"', gloss)
    }
    sentences = sorted(sentence for sentence in quoted if len(sentence.split()) >= 5)
    chance.shuffle(sentences)
    text = "\n".join(sentences)[:TEXT_BYTES].rsplit("\n", 1)[0] + "\n"
    (ROOT / "rnn_rpc/sample_data/sentences.txt").write_text(text)

    rows = []
    for number, topic in TOPICS.items():
        definitions = sorted(
            {gloss.split('"')[0].strip("; :") for n, gloss in entries if n == number}
        )
        rows += [
            (definition, topic) for definition in chance.sample(definitions, ROWS_FOR_EACH_TOPIC)
        ]
    chance.shuffle(rows)
    with open(ROOT / "ddp_rpc/sample_data/topics.csv", "w", newline="") as table:
        csv.writer(table, lineterminator="\n").writerows([("definition", "label"), *rows])

    chats = [
        {
            "messages": [
                {"role": "user", "content": f"Define something of the kind: {topic}"},
                {"role": "assistant", "content": definition},
            ]
        }
        for definition, topic in rows[:CHATS]
    ]
    lines = "".join(json.dumps(chat) + "\n" for chat in chats)
    (ROOT / "llm_finetune/sample_data/definitions.jsonl").write_text(lines)

    pairs = []
    for definition, topic in [row for row in rows[CHATS:] if len(row[0].split()) > 3][:PAIRS]:
        words = definition.split()
        while words == definition.split():
            chance.shuffle(words)
        prompt = [{"role": "user", "content": f"Define something of the kind: {topic}"}]
        pairs.append({"prompt": prompt, "chosen": definition, "rejected": " ".join(words)})
    lines = "".join(json.dumps(pair) + "\n" for pair in pairs)
    (ROOT / "llm_finetune/sample_data/pairs.jsonl").write_text(lines)

    for folder in ("rnn_rpc", "ddp_rpc", "llm_finetune"):
        (ROOT / folder / "sample_data/LICENSE").write_text(notice)


if __name__ == "__main__":
    main()
