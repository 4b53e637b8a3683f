"""Train an LSTM language model whose embedding and decoder live on a parameter server.

    python main.py
    torchrun --standalone --nproc-per-node 2 main.py

Rank 0 is the trainer and rank 1 the server.
"""

from __future__ import annotations

import functools
import math
from argparse import Namespace
from datetime import timedelta
from pathlib import Path

# First, so that it can say what to install where PyTorch has no RPC.
from support.rpc import (
    OptimizerProxy,
    Part,
    collect_state,
    launch,
    own_module,
    publish,
    published,
    reset_watchdog,
    role_device,
    rpc_options,
    watchdog,
    watching_peers,
)

# isort: split
import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
import torch.distributed.optim as dist_optim
from torch.distributed import rpc

from corpus import PADDING, Corpus, load_corpus, windows
from rnn import LanguageModel, SplitLanguageModel
from support.reporting import Progress, StepLog, print_layout
from support.runtime import (
    SAMPLE_DATA,
    Parser,
    UsageError,
    broadcast,
    count,
    fraction,
    number,
    one_line_errors,
    positive,
    require_room_for,
    restart_safe_store,
    say,
    seed_from,
    set_up_process,
    up_to,
)
from support.saving import RunDirectory, Snapshots

WORKERS = ["trainer", "server"]
OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def rpc_setup(device: torch.device, timeout: timedelta) -> None:
    set_up_process(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    # Wherever they compute, the workers send each other only CPU tensors.
    backend = dist.get_default_backend_for_device("cpu")
    store, rank, world_size = restart_safe_store(timeout, None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    rpc.init_rpc(
        WORKERS[rank],
        rank=rank,
        world_size=world_size,
        rpc_backend_options=rpc_options(store, timeout),
    )


def seed_dropout(seed: int, epoch: int) -> None:
    seed_from(next(own_module().parameters()).device, seed, epoch, dist.get_rank())


def gradient_norm(context: int) -> float:
    # Distributed autograd does not fill .grad. Each worker's gradients are in its own context.
    return torch.nn.utils.get_total_norm(dist_autograd.get_gradients(context).values()).item()


def scale_gradients(context: int, scale: float) -> None:
    for gradient in dist_autograd.get_gradients(context).values():
        gradient.mul_(scale)


def clip_gradients(context: int, limit: float) -> None:
    """Clip by the norm of the whole model's gradient, as one process would."""
    own_norm = gradient_norm(context)
    servers_norm = rpc.rpc_sync("server", gradient_norm, args=(context,))
    scale = limit / (math.hypot(own_norm, servers_norm) + 1e-6)
    if scale < 1:
        scale_gradients(context, scale)
        rpc.rpc_sync("server", scale_gradients, args=(context, scale))


def train(
    model: SplitLanguageModel,
    optimizer: dist_optim.DistributedOptimizer,
    corpus: Corpus,
    progress: Progress,
    args: Namespace,
) -> None:
    """Train for one epoch."""
    for worker in WORKERS:
        rpc.rpc_sync(worker, seed_dropout, args=(args.seed, progress.epoch))
    batches = windows(corpus.train, args.batch_size, args.bptt)
    state = None
    log = StepLog(progress, len(batches), args.epochs, args)

    model.train()
    for inputs, targets in batches:
        tokens = int((targets != PADDING).sum())
        with dist_autograd.context() as context:
            # long() also copies: RPC would send a view together with the whole text behind it.
            loss, state = model(inputs.long(), targets.long(), state)
            dist_autograd.backward(context, [loss / tokens])
            clip_gradients(context, args.clip)
            optimizer.step(context)
        progress.advance(tokens)
        log.add(loss, published().optimizer, tokens)
        reset_watchdog()
    progress.add_loss(log.take_loss())
    progress.trained = True


@torch.no_grad()
def evaluate(model: torch.nn.Module, corpus: Corpus, args: Namespace) -> dict[str, float]:
    """Score every held-out token once."""
    loss_sum = 0.0
    tokens = 0
    state = None
    model.eval()
    for inputs, targets in windows(corpus.test, args.batch_size, args.bptt):
        loss, state = model(inputs.long(), targets.long(), state)
        loss_sum += loss.item()
        tokens += int((targets != PADDING).sum())
        reset_watchdog()
    mean = loss_sum / tokens
    return {
        "test_loss": mean,
        "test_perplexity": math.exp(mean) if mean < 700 else math.inf,
        "test_count": tokens,
    }


def build_part(rank: int, device: torch.device, snapshots: Snapshots, args: Namespace) -> Progress:
    """Both workers build the same model, keep their own half, and load it from any snapshot."""
    build = functools.partial(LanguageModel, len(snapshots.out.facts["vocabulary"]), args)
    require_room_for(build, "Lower --hidden_size, --layers or --vocab_size.")
    torch.manual_seed(args.seed)
    whole = build()
    name = "core" if rank == 0 else "words"
    module = whole.get_submodule(name).to(device)
    optimizer = OPTIMIZERS[args.optimizer](module.parameters(), lr=args.lr)
    part = Part(name, module, optimizer)
    publish(part)
    snapshot = snapshots.load_newest(like=whole.state_dict())
    if snapshot:
        part.load(snapshot)
        return snapshots.resume(snapshot, args.epochs)
    return Progress()


def run_trainer(corpus: Corpus, snapshots: Snapshots, progress: Progress, args: Namespace) -> None:
    results = snapshots.out
    say(f"{results.facts['data']} | unigram perplexity {corpus.unigram_perplexity():.1f}")
    unknown = [f"{(tokens == 1).sum() / len(tokens):.1%}" for tokens in (corpus.train, corpus.test)]
    say(
        f"{len(corpus.test)} tokens held out, from {args.test_data or 'a seeded tenth'} | split "
        f"into words by --tokenize {corpus.tokenize} | not in the vocabulary: {unknown[0]}, and "
        f"{unknown[1]} held out"
    )
    model = SplitLanguageModel(rpc.remote("server", own_module), own_module())
    optimizer = dist_optim.DistributedOptimizer(OptimizerProxy, model.parameter_rrefs())

    def save() -> None:
        weights, states = collect_state(WORKERS)
        snapshots.save(progress.state_dict() | {"MODEL_STATE": weights, "OPTIMIZER_STATE": states})

    while progress.epochs_run < args.epochs:
        if not progress.trained:
            train(model, optimizer, corpus, progress, args)
            save()  # So that a failed evaluation costs no training.
        scores = evaluate(model, corpus, args)
        progress.finish_epoch(**scores)
        results.log_epoch(progress)
        save()
    weights, _ = collect_state(WORKERS)
    results.save_checkpoint(weights)


@one_line_errors
def main(args: Namespace) -> None:
    rank, world_size = launch(args, len(WORKERS))
    if world_size != len(WORKERS):
        raise UsageError(
            f"this example has one trainer and one server, not {world_size} processes. Start 2."
        )
    device = role_device(args.device, ranks=range(world_size))
    rpc_setup(device, timedelta(seconds=args.timeout))
    print_layout(device, args.batch_size)

    with watching_peers(args.timeout) as everyone:
        corpus = load_corpus(args) if rank == 0 else None
        dist.barrier(everyone)
        facts = broadcast(corpus.facts if corpus else {}, args.timeout)
        results = RunDirectory(args, facts, writer=rank == 0, resumes=True)
        tokens, checksum = facts["held_out"]
        snapshots = Snapshots(results, {"test": {"length": tokens, "checksums": [checksum]}})
        progress = build_part(rank, device, snapshots, args)
        dist.barrier(everyone)
        if corpus:
            # A trainer that is stuck in a loop still sends heartbeats, so its peers cannot tell.
            with watchdog(args.timeout):
                run_trainer(corpus, snapshots, progress, args)
        # The server has no loop. Its RPC threads answer calls until the trainer has finished.
    dist.destroy_process_group()


def arguments() -> Parser:
    parser = Parser(__doc__)
    words = number(int, lambda n: n > 2, "a whole number above 2")
    ways = ["auto", "words", "spaces"]
    parser.add_argument(
        "--data", type=Path, default=SAMPLE_DATA / "sentences.txt", help="text to train on"
    )
    parser.add_argument("--test_data", type=Path, help="held-out text (default: a tenth of --data)")
    parser.add_argument("--encoding", help="text encoding (default: UTF-8)")
    parser.add_argument(
        "--tokenize", choices=ways, default="auto", help="spaces leaves split text as it is"
    )
    parser.add_argument(
        "--vocab_size", type=words, default=10_000, help="most words, with <eos> and <unk>"
    )
    parser.add_argument("--epochs", type=count, default=3, help="epochs to train in all")
    parser.add_argument(
        "--hidden_size", type=up_to(65_536), default=128, help="width of the embedding and the LSTM"
    )
    parser.add_argument("--layers", type=up_to(1000), default=1, help="layers of the LSTM")
    parser.add_argument(
        "--bptt", type=count, default=20, help="words that gradients flow back through"
    )
    parser.add_argument("--clip", type=positive, default=0.5, help="largest norm of the gradients")
    parser.add_argument("--dropout", type=fraction, default=0.3, help="fraction of units to drop")
    parser.add_run(batch_size=16)
    parser.add_optimizer({"adam": 0.005, "sgd": 5.0})
    parser.add_timeout()
    parser.add_resuming()
    parser.uses_memory("bptt", "hidden_size", "vocab_size")
    parser.may_change("dropout", "epochs", "clip")
    # The server needs none.
    parser.per_node("data", "test_data", "encoding", "tokenize", "vocab_size", "bptt")
    return parser


if __name__ == "__main__":
    main(arguments().parse())
