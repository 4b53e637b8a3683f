"""rnn_rpc's model, data and optimizer in one process."""

import main as example
import torch

from corpus import PADDING, load_corpus, windows
from rnn import LanguageModel
from support.devices import single_device
from support.memory import keep_freed_memory
from support.progress import Progress
from support.results import Results


def main() -> None:
    args = example.arguments().parse()
    corpus = load_corpus(args)
    keep_freed_memory()
    results = Results(args, corpus.facts)
    torch.manual_seed(args.seed)
    model = LanguageModel(len(corpus.vocabulary), args).to(single_device(args.device))
    optimizer = example.OPTIMIZERS[args.optimizer](model.parameters(), lr=args.lr)

    progress = Progress()
    while progress.epochs_run < args.epochs:
        model.train()
        state = None
        for inputs, targets in windows(corpus.train, args.batch_size, args.bptt):
            tokens = int((targets != PADDING).sum())
            loss, state = model(inputs.long(), targets.long(), state)
            optimizer.zero_grad()
            (loss / tokens).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
            optimizer.step()
            progress.advance(tokens)
            progress.add_loss(loss.item())
        results.record(progress, example.evaluate(model, corpus, args))


if __name__ == "__main__":
    main()
