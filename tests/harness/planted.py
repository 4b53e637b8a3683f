"""Right training scripts in several styles, and faults to plant in them by editing their text."""

import json
import shutil
from typing import NamedTuple

from .jobs import ROOT

SCRIPTS = ROOT / "tests/checked_scripts"
SAMPLE = ROOT / "script_checker/sample/train.py"
SHARE = ["{share:24}"]
EVERY = (
    "device collectives learning replicas samples randomness one_process evaluation saving resume"
)
ALWAYS = "collectives learning replicas samples"
# For each script: its arguments, and the checks that must say "ok".
RIGHT = {
    "loader": (SHARE, EVERY),
    "images": ([*SHARE, "{out}"], EVERY.replace("evaluation", "")),
    "spawned": (SHARE, f"{ALWAYS} device one_process"),
    "windows": ([], EVERY.replace("one_process", "")),
    "sharded": ([], f"{ALWAYS} device one_process saving resume"),
    "adversarial": ([], f"{ALWAYS} randomness one_process saving resume"),
    "contrastive": ([], f"{ALWAYS} one_process"),
    "by_hand": ([], "collectives learning replicas one_process"),
    "stream": ([], f"{ALWAYS} one_process"),
    "padded": (SHARE, f"{ALWAYS} device randomness one_process"),
    "with_accelerate": (SHARE, EVERY.replace("evaluation", "")),
    "with_lightning": (SHARE, EVERY.replace("device", "")),
}


class Fault(NamedTuple):
    script: str
    edits: dict  # From the right text to the wrong one.
    check: str
    evidence: str  # Words of the finding.
    line: str  # Words of the line that it points at.
    also: str = ""  # The other checks that this fault rightly fails.


SAVE = """torch.save(snapshot, "snapshot.tmp")
        os.replace("snapshot.tmp", "snapshot.pt")"""
SET_DEVICE = "torch.cuda.set_device(gpu)\n"
JOIN = 'dist.init_process_group("nccl")\n'
HELD_OUT = "range(rank, len(test), world_size)"
FAULTS = {
    "device by RANK": Fault(
        "loader", {'environ["LOCAL_RANK"]': 'environ["RANK"]'}, "device", "two nodes", "set_device"
    ),
    "device never set": Fault("loader", {SET_DEVICE: ""}, "device", "used GPU 0", ".cuda()"),
    "device set after the group": Fault(
        "loader",
        {SET_DEVICE + JOIN: JOIN + SET_DEVICE},
        "device",
        "before the device",
        "init_process",
    ),
    "barrier on rank 0 only": Fault(
        "loader",
        {"    dist.barrier()": "        dist.barrier()"},
        "collectives",
        "rank 0 was in barrier",
        "dist.barrier()",
    ),
    "uneven shards": Fault(
        "stream",
        {"with model.join():": "if True:"},
        "collectives",
        "rank 1 had ended",
        "backward()",
    ),
    "uneven evaluation under FSDP": Fault(
        "sharded",
        {
            "    step += 1\n": "    step += 1\n    with torch.no_grad():\n"
            "        for row in rows[:3][rank::world_size]:\n            model(row)\n"
        },
        "collectives",
        "rank 0 was in all_gather",
        "backward()",
    ),
    "two sums in another order": Fault(
        "by_hand",
        {
            "    dist.all_reduce(total)\n    dist.all_reduce(count)\n": "    for turn in (0, 1):\n"
            "        if turn == rank:\n            dist.all_reduce(total)\n"
            "        else:\n            dist.all_reduce(count)\n"
        },
        "collectives",
        "rank 1 was in all_reduce",
        "all_reduce(count)",
    ),
    "gradients never cleared": Fault(
        "loader",
        {"        optimizer.zero_grad()\n": ""},
        "learning",
        "step 2 added its gradient",
        "optimizer.step()",
        also="resume",
    ),
    "gradients cleared too late": Fault(
        "contrastive",
        {"optimizer.step()": "model.zero_grad()\n        optimizer.step()"},
        "learning",
        "zero, or missing",
        "loss.backward()",
    ),
    "layer missing from the optimizer": Fault(
        "loader", {"SGD(model.param": "SGD(net[0].param"}, "learning", "3.weight", "SGD("
    ),
    "optimizer made before sharding": Fault(
        "sharded",
        {
            "optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)\n": "",
            "fully_shard(model[1])": "optimizer = torch.optim.AdamW(model.parameters())\n"
            "fully_shard(model[1])",
            "if step % 6 == 0:": "if False:",
        },
        "learning",
        "the optimizer's weights have none",
        "AdamW(",
    ),
    "weights never initialised": Fault(
        "sharded",
        {"for weight in model.parameters():": "for weight in model[1:].parameters():"},
        "learning",
        "0.weight had no values",
        "to_empty",
    ),
    "no step": Fault(
        "contrastive", {"optimizer.step()": "pass"}, "learning", "never took", "backward"
    ),
    "rate of zero": Fault(
        "contrastive", {"(), 0.1)": "(), 0.0)"}, "learning", "rate was 0", "step()"
    ),
    "loss that is not finite": Fault(
        "contrastive", {"(), 0.1)": "(), 1e30)"}, "learning", "not finite", "backward()"
    ),
    "loss through model.module": Fault(
        "loader",
        {"entropy(model(": "entropy(model.module("},
        "replicas",
        "goes around DDP",
        "model.module(",
        also="one_process resume",
    ),
    "no_sync left on": Fault(
        "windows",
        {"if part == 0 else": "if part < 2 else"},
        "replicas",
        "no_sync",
        "get_batch()",
        "resume",
    ),
    "replicas start apart": Fault(
        "by_hand",
        {"dist.broadcast(weight.data, src=0)": "pass"},
        "replicas",
        "start with different",
        "RMSprop",
        also="one_process",
    ),
    "scheduler on rank 0 only": Fault(
        "loader",
        {"    scheduler.step()": "    if rank == 0:\n        scheduler.step()"},
        "replicas",
        "different learning rates",
        "LambdaLR",
        also="resume",
    ),
    "no sampler": Fault(
        "loader", {"sampler=sampler, ": ""}, "samples", "the same batch", "for x, y in loader"
    ),
    "sampler seeded by rank": Fault(
        "loader",
        {"Sampler(train)": "Sampler(train, seed=rank)"},
        "samples",
        "in common",
        "in loader",
    ),
    "sampler seeded by rank, with augmentation": Fault(
        "images", {"seed=7": "seed=rank"}, "samples", "in common", "in loader"
    ),
    "sampler seeded by rank, with padding": Fault(
        "padded", {"seed=0)": "seed=dist.get_rank())"}, "samples", "in common", "in loader"
    ),
    "no set_epoch": Fault(
        "loader", {"    sampler.set_epoch(epoch)\n": ""}, "samples", "same order", "in loader"
    ),
    "no set_epoch, under mp.spawn": Fault(
        "spawned", {"        sampler.set_epoch(epoch)\n": ""}, "samples", "same order", "in loader"
    ),
    "one seed for hand-made batches": Fault(
        "windows",
        {"seed(1 + rank)": "seed(1)"},
        "samples",
        "in common",
        "get_batch()",
        "randomness",
    ),
    "every worker reads the whole stream": Fault(
        "stream",
        {"Lines(), 12 // dist.get_world_size())": "Lines(), 6, num_workers=2)"},
        "samples",
        "the one before",
        "DataLoader(",
    ),
    "same noise": Fault(
        "contrastive",
        {"queries @": "(queries + torch.randn_like(queries)) @"},
        "randomness",
        "the same noise",
        "randn_like",
    ),
    "same dropout masks": Fault(
        "loader", {"epoch * world_size + rank": "epoch"}, "randomness", "dropout masks", "model(x"
    ),
    "same augmentation": Fault(
        "images", {"100 + rank": "100"}, "randomness", "worker 0 of rank 1", "__getitem__"
    ),
    "a Dataset's own generator": Fault(
        "images",
        {
            "        self.pixels =": "        self.coin = random.Random(0)\n        self.pixels =",
            "random.random()": "self.coin.random()",
        },
        "randomness",
        "self.coin",
        "__getitem__",
    ),
    "mean over a rank's own tokens": Fault(
        "sharded",
        {"world_size / everyone[:, 1:]": "1 / mine[:, 1:]"},
        "one_process",
        "differs by",
        "backward()",
    ),
    "summed loss": Fault(
        "loader",
        {"y.to(gpu))": 'y.to(gpu), reduction="sum")', "lr=0.2": "lr=0.01"},
        "one_process",
        "0.5 times as large",
        "backward()",
    ),
    "gradients added and not averaged": Fault(
        "by_hand", {"weight.grad /= world_size": "pass"}, "one_process", "2 times", "backward()"
    ),
    "clipping by one shard's norm": Fault(
        "sharded",
        {
            "nn.utils.clip_grad_norm_(model.parameters(), 0.1)": "shards = [w.grad.to_local() for w"
            " in model.parameters()]\n    torch._foreach_mul_(shards, 0.1 / "
            "nn.utils.get_total_norm(shards))"
        },
        "one_process",
        "differs by",
        "backward()",
    ),
    "gather that drops its gradient": Fault(
        "contrastive",
        {
            "everyone = all_gather(keys)": "everyone = [torch.empty_like(keys) for _ in "
            "range(world_size)]\n        dist.all_gather(everyone, keys)\n"
            "        everyone[rank] = keys"
        },
        "one_process",
        "carries no gradient",
        "dist.all_gather",
    ),
    "evaluation in training mode": Fault(
        "loader", {"    model.eval()\n": ""}, "evaluation", "dropout acting", "net(x"
    ),
    "training in evaluation mode": Fault(
        "loader", {"    model.train()\n": ""}, "evaluation", "model.train()", "model(x", "resume"
    ),
    "DistributedSampler in evaluation": Fault(
        "loader",
        {HELD_OUT: "DistributedSampler(test)"},
        "evaluation",
        "repeats 1",
        "in test_loader",
    ),
    "every rank writes one file": Fault(
        "contrastive",
        {"dist.barrier()": 'torch.save(model.state_dict(), "model.pt")\ndist.barrier()'},
        "saving",
        "ranks 0 and 1 both write model.pt",
        "torch.save",
    ),
    "save straight to the final name": Fault(
        "loader",
        {SAVE: 'torch.save(snapshot, "snapshot.pt")'},
        "saving",
        "straight over",
        "torch.save",
    ),
    "last save deleted first": Fault(
        "loader",
        {SAVE: f'if epoch:\n            os.remove("snapshot.pt")\n        {SAVE}'},
        "saving",
        "deleted before",
        "os.remove",
    ),
    "newest save is half written": Fault(
        "images",
        {
            'open(out / "next", "wb")': 'open(out / f"epoch-{epoch}.pt", "wb")',
            '(out / "next").rename(out / f"epoch-{epoch}.pt")': "pass",
        },
        "saving",
        "the same command failed",
        "torch.save",
    ),
    "repeated epoch": Fault(
        "loader", {'["epoch"] + 1': '["epoch"]'}, "resume", "position: ", "torch.load"
    ),
    "snapshot never loaded": Fault(
        "loader", {'os.path.exists("snapshot.pt")': "False"}, "resume", "from step 1", "torch.save"
    ),
    "scheduler not restored": Fault(
        "loader",
        {'    scheduler.load_state_dict(snapshot["scheduler"])\n': ""},
        "resume",
        "rate: step 9 after the kill used lr 0.1, where the unbroken run used 0.066667",
        "LambdaLR",
    ),
    "optimizer not restored": Fault(
        "windows",
        {'    optimizer.load_state_dict(state["optimizer"])\n': ""},
        "resume",
        "optimizer state: ",
        "torch.load",
    ),
    "sharded optimizer loads as empty": Fault(
        "sharded",
        {
            "    dcp.load(": "    optimizer.state.clear()\n    moments = {}\n    dcp.load(",
            "    set_state_dict(": "    # set_state_dict(",
        },
        "resume",
        "an empty optimizer state",
        "dcp.load",
    ),
    "GPU's random state not restored": Fault(
        "windows",
        {'    torch.cuda.set_rng_state(state["random"][rank][1])\n': ""},
        "resume",
        "random state: ",
        "torch.load",
    ),
    "augmentation not restored": Fault(
        "images",
        {'torch.set_rng_state(saved["random"][rank].cpu())': "pass"},
        "resume",
        "samples: ",
        "torch.load",
    ),
    "weights not restored": Fault(
        "loader",
        {'    net.load_state_dict(snapshot["model"])\n': ""},
        "resume",
        "weights: ",
        "torch.load",
    ),
}


def write_script(directory, name, edits=None):
    """A copy of a right script as `train.py`, with these edits, and the data that it reads."""
    text = (SAMPLE if name == "loader" else SCRIPTS / f"{name}.py").read_text()
    for right, wrong in (edits or {}).items():
        assert text.count(right) == 1, right
        text = text.replace(right, wrong)
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "data").mkdir(parents=True)
    rows = [json.dumps([number / 97, number % 7 / 7, number % 3 / 3]) for number in range(97)]
    (directory / "data/rows.jsonl").write_text("\n".join(rows))
    (directory / "train.py").write_text(text)
    return directory / "train.py"
