"""rnn_rpc's model, data and optimizer in one process."""

import main as example
import torch

from corpus import PADDING, load_corpus, windows
from rnn import LanguageModel
from support.reporting import Progress
from support.runtime import single_device, tune_process_for_cpu
from support.saving import RunDirectory


def main() -> None:
    args = example.arguments().parse()
    corpus = load_corpus(args)
    tune_process_for_cpu(single_device(args.device))
    results = RunDirectory(args, corpus.facts)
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
        progress.finish_epoch(**example.evaluate(model, corpus, args))
        results.log_epoch(progress)


if __name__ == "__main__":
    main()
