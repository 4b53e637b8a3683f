"""Write Banking77 as conversations for llm_finetune, or as pairs that reject a wrong intent.

python benchmarks/banking77.py train.csv > train.jsonl
python benchmarks/banking77.py train.csv --pairs > train-pairs.jsonl
"""

import argparse
import csv
import difflib
import json
import random

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--pairs", action="store_true", help="for dpo.py")
    parser.add_argument("--every", type=int, default=1, help="keep one row in this many")
    args = parser.parse_args()
    with open(args.table, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    intents = sorted({row["category"] for row in rows})
    chance = random.Random(0)
    for row in rows[:: args.every]:
        intent = row["category"]
        prompt = [
            {"role": "system", "content": "Name the intent."},
            {"role": "user", "content": row["text"]},
        ]
        if args.pairs:  # One of the five intents with the most similar names.
            wrong = chance.choice(difflib.get_close_matches(intent, intents, n=6, cutoff=0)[1:])
            print(json.dumps({"prompt": prompt, "chosen": intent, "rejected": wrong}))
        else:
            print(json.dumps({"messages": [*prompt, {"role": "assistant", "content": intent}]}))
