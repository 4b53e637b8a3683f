"""Write text with a finished run, in one process and without RPC.

python generate.py runs/main --prompt "she was"
"""

import unicodedata
from argparse import Namespace
from pathlib import Path

import torch

from corpus import END_OF_LINE, join_words, split_words
from rnn import LanguageModel
from support.runtime import (
    Once,
    Parser,
    count,
    note,
    one_line_errors,
    positive,
    single_device,
    whole,
)
from support.saving import load_run, load_weights


@one_line_errors
@torch.no_grad()
def main(args: Namespace) -> None:
    run, weights = load_run(args.run_dir, needs="vocabulary")
    vocabulary = run["vocabulary"]
    model = LanguageModel(len(vocabulary), Namespace(**run["settings"]))
    load_weights(model, weights, args.run_dir)
    model.to(single_device(args.device)).eval()

    numbers = {word: number for number, word in enumerate(vocabulary)}
    words = split_words(unicodedata.normalize("NFC", args.prompt), run["tokenize"])
    if unknown := [word for word in words if word not in numbers]:
        note(f"not in the vocabulary: {' '.join(unknown)}")
    tokens = torch.tensor([0, *(numbers.get(word, 1) for word in words)])
    state = None
    generator = torch.Generator().manual_seed(args.seed)
    for _ in range(args.words):
        outputs, state = model.core(model.words.embed(tokens.view(-1, 1)), state)
        logits = model.words.decode(outputs[-1, 0]).cpu().double()
        logits[1] = -torch.inf  # <unk> is no word to write.
        tokens = torch.multinomial((logits / args.temperature).softmax(0), 1, generator=generator)
        words.append(vocabulary[tokens.item()])
    text = " ".join(words) if run["tokenize"] == "spaces" else join_words(words)
    print("\n".join(line.strip() for line in text.split(END_OF_LINE)))


def arguments() -> Parser:
    parser = Parser(__doc__)
    parser.add_argument("run_dir", type=Path, help="a run's --out, or a file in it such as best.pt")
    parser.add_argument("--prompt", action=Once, default="", help="text to continue")
    parser.add_argument("--words", type=count, default=40, help="words to add")
    parser.add_argument(
        "--temperature", type=positive, default=0.8, help="lower is more predictable"
    )
    parser.add_argument("--seed", type=whole, default=0, help="fixes the choices")
    parser.add_device()
    return parser


if __name__ == "__main__":
    main(arguments().parse())
