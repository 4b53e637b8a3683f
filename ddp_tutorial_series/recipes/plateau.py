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


def main(args: Namespace) -> None:
    device = basics.ddp_setup(args)
    basics.seed_from(args.seed)
    train, test = make_data()
    data = f"{len(train)} + {len(test)} samples"

    module = make_model().to(device)
    model = DDP(module, device_ids=None if device.type == "cpu" else [device.index])
    basics.warm_up(model, torch.stack([train[0][0], train[1][0]]).to(device))
    optimizer = OPTIMIZERS[args.optimizer](module.parameters(), lr=args.lr)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.3, patience=args.lr_patience)

    snapshot = basics.load_snapshot(args, data)
    steps_done = snapshot.get("STEP", 0)
    history = snapshot.get("HISTORY", [])
    best = snapshot.get("BEST", {"step": 0, "loss": math.inf, "weights": None})
    if snapshot:
        module.load_state_dict(snapshot["MODEL_STATE"])
        optimizer.load_state_dict(snapshot["OPTIMIZER_STATE"])  # It has the lowered rate.
        scheduler.load_state_dict(snapshot["SCHEDULER_STATE"])  # It has the count of bad scores.

    def out_of_patience(step: int) -> bool:
        return step - best["step"] >= args.patience * args.eval_every

    # DDP divides the gradients by the world size. Undo that, and divide by the global batch.
    scale = dist.get_world_size() / args.global_batch_size
    losses = []
    for inputs, labels in basics.training_loader(train, steps_done, args):
        if out_of_patience(steps_done):  # Here, so that a job that has stopped stays stopped.
            basics.say(f"Stopping: the loss was best at step {best['step']}. See --patience.")
            break
        basics.seed_from(args.seed, steps_done, dist.get_rank())  # For dropout.
        loss = F.cross_entropy(model(inputs.to(device)), labels.to(device), reduction="sum") * scale
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        steps_done += 1

        on_schedule = steps_done % args.eval_every == 0
        if not on_schedule and steps_done < args.steps:
            continue
        basics.require_finite(module.parameters())
        test_loss, accuracy = evaluate(module, test, device, args)
        row = basics.report(
            steps_done,
            train_loss=basics.mean_loss(losses),
            test_loss=test_loss,
            test_accuracy=accuracy,
            lr=optimizer.param_groups[0]["lr"],
        )
        history.append(row)
        # A last step between two evaluations decides nothing, so that with more --steps the run
        # carries on as if it had never ended.
        if on_schedule:
            scheduler.step(test_loss)
            if test_loss < best["loss"]:
                weights = copy.deepcopy(basics.on_cpu(module.state_dict()))
                best = {"step": steps_done, "loss": test_loss, "weights": weights}
        # After the decisions, and with the best weights, so that a kill cannot part the two.
        snapshot = {
            "STEP": steps_done,
            "HISTORY": history,
            "MODEL_STATE": module.state_dict(),
            "OPTIMIZER_STATE": optimizer.state_dict(),
            "SCHEDULER_STATE": scheduler.state_dict(),
            "BEST": best,
        }
        basics.save_snapshot(snapshot, args, data)
        if best["step"] == steps_done:
            basics.save(best["weights"], args.out / "best.pt")

    basics.save(module.state_dict(), args.out / "checkpoint.pt")
    if best["weights"] is not None:  # Again, in case a kill came just after its snapshot.
        basics.save(best["weights"], args.out / "best.pt")
    basics.leave()


if __name__ == "__main__":
    parser = basics.Parser(__doc__, steps=3000, rates={"adam": 0.005, "sgd": 0.2})
    parser.add(
        "--lr_patience", type=basics.whole, default=1, help="bad scores before one lowers the rate"
    )
    parser.add("--patience", type=basics.count, default=5, help="bad scores that stop the job")
    main(parser.parse())
