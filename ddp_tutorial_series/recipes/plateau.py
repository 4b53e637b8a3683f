"""Decisions from a score: lower the rate at a plateau, keep the best model, and stop early.

    torchrun --standalone --nproc-per-node 2 plateau.py

Every rank decides for itself, from the same all-reduced score. What the decisions remember is in
the snapshot.
"""

import copy
import math
from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import ReduceLROnPlateau

import basics
import sample
from support.runtime import count, one_line_errors, say, whole
from support.saving import on_cpu

OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def make_data() -> tuple[Any, Any]:
    """Put your own Datasets here. The second steers the run, so it is no longer a fair test."""
    return sample.images("train"), sample.images("t10k")


def make_model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.GELU(), nn.Linear(128, 10))


@torch.no_grad()
def evaluate(module: nn.Module, test: Any, device: torch.device, args: Namespace) -> list[float]:
    """The mean loss and the accuracy, with the same bits on every rank."""
    basics.share_buffers(module)
    module.eval()
    totals = torch.zeros(2, device=device)
    for inputs, labels in basics.held_out_loader(test, args):
        logits = module(inputs.to(device))
        labels = labels.to(device)
        totals[0] += F.cross_entropy(logits, labels, reduction="sum")
        totals[1] += (logits.argmax(dim=1) == labels).sum()
    module.train()
    # By their own shares, ranks would lower the rate at different steps, or stop and leave the
    # others waiting.
    dist.all_reduce(totals)
    return (totals / len(test)).tolist()


@one_line_errors
def main(args: Namespace) -> None:
    device = basics.ddp_setup(args)
    run = basics.Run(args)
    basics.seed_from(args.seed)
    train, test = make_data()

    module = make_model().to(device)
    model = DDP(module)
    basics.warm_up(model, torch.stack([train[0][0], train[1][0]]).to(device))
    optimizer = OPTIMIZERS[args.optimizer](module.parameters(), lr=args.lr)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.3, patience=args.lr_patience)

    # The optimizer has the lowered rate, and the scheduler the count of bad scores.
    parts = {"MODEL_STATE": module, "OPTIMIZER_STATE": optimizer, "SCHEDULER_STATE": scheduler}
    run.values["BEST"] = {"step": 0, "loss": math.inf, "weights": None}
    run.resume(parts, *basics.identify(train, test, args))
    best = run.values["BEST"]

    def evaluate_if_due() -> None:
        if not run.evaluation_is_due:
            return
        with run.evaluating():
            test_loss, accuracy = evaluate(module, test, device, args)
        run.report(test_loss=test_loss, test_accuracy=accuracy, lr=optimizer.param_groups[0]["lr"])
        # A last step between two evaluations decides nothing, so that with more --steps the run
        # carries on as if it had never ended.
        if run.step % args.eval_every == 0:
            scheduler.step(test_loss)
            if test_loss < best["loss"]:
                weights = copy.deepcopy(on_cpu(module.state_dict()))
                best.update(step=run.step, loss=test_loss, weights=weights)
        # After the decisions, and with the best weights, so that a kill cannot part the two.
        run.save()
        if best["step"] == run.step:
            run.save_weights(best["weights"], "best.pt")

    evaluate_if_due()
    # DDP divides the gradients by the world size. Undo that, and divide by the global batch.
    scale = dist.get_world_size() / args.global_batch_size
    for inputs, labels in run.steps(basics.training_loader(train, run.step, args)):
        # Here, so that a job that has stopped stays stopped.
        if run.step - best["step"] >= args.patience * args.eval_every:
            say(f"Stopping: the loss was best at step {best['step']}. See --patience.")
            break
        loss = F.cross_entropy(model(inputs.to(device)), labels.to(device), reduction="sum") * scale
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.finish_step(train_loss=loss)
        evaluate_if_due()

    run.save_weights(module.state_dict())
    if best["weights"] is not None:  # Again, in case a kill came just after its snapshot.
        run.save_weights(best["weights"], "best.pt")
    run.close()


if __name__ == "__main__":
    parser = basics.arguments(__doc__, steps=3000, rates={"adam": 0.005, "sgd": 0.2})
    parser.add_argument(
        "--lr_patience", type=whole, default=1, help="bad scores before one lowers the rate"
    )
    parser.add_argument("--patience", type=count, default=5, help="bad scores that stop the job")
    main(parser.parse())
