"""one_file.py keeps the promises by itself."""

import ast
import math
import re
import shutil
import sys

import pytest
import torch

from harness.jobs import ONE_FILE, ROOT
from harness.results import assert_close, contents, snapshot

WORDS = [3, "--dropout", 0.2, "--global_batch_size", 50]  # 48 steps an epoch, in unequal shares.


@pytest.fixture(scope="module")
def unbroken(launch_once):
    launch_once.torchrun(3, ONE_FILE, *WORDS, "--out", "out").succeeds()
    return launch_once.directory / "out"


def test_it_imports_only_torch():
    nodes = list(ast.walk(ast.parse(ONE_FILE.read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"torch"}


@pytest.mark.quick
def test_alone_three_ranks_equal_one(launch, tmp_path):
    script, printed = shutil.copy(ONE_FILE, tmp_path), []
    for processes in (1, 3):
        job = launch.torchrun(
            processes, script, 2, "--global_batch_size", 50, "--out", processes
        ).succeeds()
        printed.append(re.findall(r"test loss (\S+) \| accuracy (\S+)%", job.stdout)[-1])
    assert_close(tmp_path / "3", tmp_path / "1", 1e-4)
    assert printed[0] == printed[1] and float(printed[0][1]) > 90


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ({"do": ["SIGKILL"], "rank": 1, "step": 60}, 48),
        ({"do": ["SIGKILL"], "save": 2}, 48),
        ({"do": ["SIGTERM"], "rank": 2, "step": 60}, 60),
    ],
    ids=["killed", "killed in a save", "signalled"],
)
@pytest.mark.ci_cases("killed in a save", "signalled")
def test_it_resumes_to_the_same_bits(fault, step, unbroken, launch, tmp_path):
    job = launch.torchrun(3, ONE_FILE, *WORDS, "--out", "out", fault=fault).fails()
    assert snapshot(tmp_path / "out")["STEP"] == step
    assert bool(re.search(r"exitcode *: 75", job.output)) == ("SIGTERM" in fault["do"])
    assert f"step {step}." in launch.torchrun(3, ONE_FILE, *WORDS, "--out", "out").succeeds().stdout
    assert_close(tmp_path / "out", unbroken, 0)


@pytest.mark.parametrize("restarts", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_restarts_in_a_row(restarts, launch, tmp_path):
    words, fault = (
        [restarts + 1, *WORDS[1:]],
        {"do": ["SIGKILL"], "rank": 1, "step": 55, "times": restarts},
    )
    launch.torchrun(3, ONE_FILE, *words, "--out", "unbroken").succeeds()
    job = launch.restarting(restarts, 3, ONE_FILE, *words, "--out", "out", fault=fault).succeeds(
        seconds=600
    )
    assert job.stdout.count("Resuming from") == job.stdout.count("fault in") == restarts
    assert_close(tmp_path / "out", tmp_path / "unbroken", 0)


def test_mistakes_leave_the_snapshot_alone(unbroken, launch, tmp_path):
    before = contents(shutil.copytree(unbroken, tmp_path / "out"))
    launch.torchrun(1, ONE_FILE, *WORDS, "--lr", 1, "--out", "out").refuses("'lr': '0.02'")
    launch.python(ONE_FILE).refuses("needs torchrun")
    assert contents(tmp_path / "out") == before


# What a user pastes in: real images with augmentation, a model with batch norm, and another
# scheduler.
FASHION = """
import numpy
class Images(Dataset):
    def __init__(self, split, augment):
        pixels = numpy.fromfile(f"{DATA}/{split}-images-idx3-ubyte", numpy.uint8, offset=16)
        self.images = torch.from_numpy(pixels).view(-1, 1, 28, 28) / 255
        labels = numpy.fromfile(f"{DATA}/{split}-labels-idx1-ubyte", numpy.uint8, offset=8)
        self.labels = labels.tolist()
        self.augment = augment
    def __len__(self):
        return len(self.labels)
    def __getitem__(self, index):
        if not self.augment:
            return self.images[index], self.labels[index]
        draws = torch.rand(()).item(), random.random(), numpy.random.rand()
        if torch.utils.data.get_worker_info():
            with open(f"draws-{os.environ['RANK']}", "a") as file:
                file.write(" ".join(map(str, draws)) + "\\n")
        return self.images[index] + sum(draws) / 20, self.labels[index]
def make_data():
    return Images("train", True), Images("t10k", False)
def make_model(dropout):
    hidden = [nn.Linear(784, 32), NORM(32), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(32, 10))
"""
COSINE = "lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps_per_epoch * epochs)"
ONE_CYCLE = "lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps_per_epoch * epochs)"
LINEAR = "lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (steps_per_epoch * epochs))"


def pasted(directory, *additions, scheduler=None, edits=()):
    source, start, ending = ONE_FILE.read_text().partition('if __name__ == "__main__":')
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    if scheduler:
        additions += (
            f"def make_scheduler(optimizer, steps_per_epoch, epochs):\n    return {scheduler}",
        )
    (directory / "train.py").write_text("\n".join([source, *additions, start + ending]))
    return directory / "train.py"


def rate(out):
    return snapshot(out)["OPTIMIZER_STATE"]["param_groups"][0]["lr"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.ci_cases("fork")
def test_real_images_and_workers_through_a_signal_to_every_process(method, small, launch, tmp_path):
    setup = (
        f"DATA, NORM = {str(small)!r}, "
        f"nn.BatchNorm1d\nmultiprocessing.set_start_method({method!r}, force=True)"
    )
    words = [
        3,
        pasted(tmp_path, setup, FASHION, scheduler=COSINE),
        2,
        "--dropout",
        0.1,
        "--global_batch_size",
        24,
    ]
    unbroken = launch.torchrun(*words, "--out", "unbroken").succeeds()
    assert float(re.findall(r"accuracy (\S+)%", unbroken.stdout)[-1]) > 50  # Guessing gets 10.

    job = launch.torchrun(
        *words, "--workers", 1, "--out", "out", fault={"do": ["pause"], "step": 5}, cold=True
    )
    job.wait_for("fault in")
    job.signal_workers("SIGTERM")
    (tmp_path / "go").touch()
    assert "saved at step 5." in job.fails().stdout and "DataLoader worker" not in job.output
    draws = [(tmp_path / f"draws-{rank}").read_text().split() for rank in range(3)]
    assert min(map(len, draws)) >= 3 * 40 and len(set(sum(draws, []))) == sum(map(len, draws))

    launch.torchrun(*words, "--workers", 2 if method == "fork" else 0, "--out", "out").succeeds()
    assert_close(tmp_path / "out", tmp_path / "unbroken", 0)


def test_with_augmentation_three_ranks_equal_one(small, launch, tmp_path):
    script = pasted(tmp_path, f"DATA, NORM = {str(small)!r}, nn.LayerNorm", FASHION)
    for processes in (1, 3):
        launch.torchrun(
            processes, script, 2, "--global_batch_size", 24, "--out", processes
        ).succeeds()
    assert_close(tmp_path / "3", tmp_path / "1", 1e-4)


def test_an_error_in_a_loader_worker_ends_the_job(launch, tmp_path):
    bug = "SeededDataset.__getitem__ = lambda self, index: 1 / 0"
    job = launch.torchrun(2, pasted(tmp_path, bug), "--workers", 2, cold=True)
    job.wait_for("ZeroDivisionError")
    job.fails(30)


def test_the_rate_falls_as_far_in_a_long_epoch_as_in_a_short_one(launch, tmp_path):
    for batch in (2, 600):
        launch.torchrun(
            1, ONE_FILE, 1, "--global_batch_size", batch, "--lr", 0.002, "--out", batch
        ).succeeds()
        assert rate(tmp_path / str(batch)) == pytest.approx(0.95 * 0.002)


def test_a_loop_that_clears_its_gradients_last_resumes_to_the_same_bits(unbroken, launch, tmp_path):
    step, clear = "            optimizer.step()\n", "            optimizer.zero_grad()\n"
    script = pasted(tmp_path, edits=[(clear, ""), (step, step + clear)])
    for epochs in (1, 3):
        job = launch.torchrun(3, script, epochs, *WORDS[1:], "--out", "out").succeeds()
    assert_close(tmp_path / "out", unbroken, 0)
    assert "note:" not in job.stdout


@pytest.mark.parametrize(
    "scheduler", [COSINE, ONE_CYCLE, LINEAR], ids=["cosine", "one cycle", "linear"]
)
@pytest.mark.ci_cases("cosine")
def test_more_epochs_stretch_the_schedule_and_say_so(scheduler, launch, tmp_path):
    script, stop = pasted(tmp_path, scheduler=scheduler), {"do": ["SIGTERM"], "step": 10}
    launch.torchrun(1, script, 2, "--out", "out").succeeds()
    job = launch.torchrun(1, script, 4, "--out", "out", fault=stop).fails()
    assert "note: the schedule is planned anew" in job.stdout
    launch.torchrun(1, script, 4, "--out", "longer", fault=stop | {"step": 110, "times": 2}).fails()
    assert rate(tmp_path / "out") == rate(tmp_path / "longer") > 0.005
    assert "note:" not in launch.torchrun(1, script, 4, "--out", "out").succeeds().stdout
    assert rate(tmp_path / "out") < 1e-4


def test_a_nan_gradient_with_a_finite_loss_is_not_saved(unbroken, launch, tmp_path):
    before = contents(shutil.copytree(unbroken, tmp_path / "out"))
    step = "            optimizer.step()\n"
    poison = (
        "            if step == 4 * 48 - 1:\n                module[0].bias.grad[0] = torch.nan\n"
    )
    script = pasted(tmp_path, edits=[(step, poison + step)])
    launch.torchrun(3, script, 4, *WORDS[1:], "--out", "out").refuses("no longer finite")
    assert contents(tmp_path / "out") == before


@pytest.mark.quick
def test_a_released_snapshot_opens_whole_and_trains_on(launch, tmp_path):
    (out := tmp_path / "out").mkdir()
    saved = torch.load(shutil.copy(ROOT / "tests/fixtures/one-file/snapshot.pt", out))
    assert "Nothing to train" in launch.torchrun(2, ONE_FILE, 1, "--out", out).succeeds().stdout
    assert_close(out, saved["MODEL_STATE"], 0)

    job = launch.torchrun(
        1, ONE_FILE, 2, "--out", out, fault={"do": ["SIGTERM"], "step": 1}
    ).fails()
    assert "the rate goes from 0.0121 to 0.019" in job.stdout and snapshot(out)["STEP"] == 51
    # One step on, the momentum is still mostly the saved one.
    old, new = (
        each["OPTIMIZER_STATE"]["state"][0]["momentum_buffer"] for each in (saved, snapshot(out))
    )
    assert torch.cosine_similarity(old.flatten(), new.flatten(), dim=0) > 0.5
    job = launch.torchrun(2, ONE_FILE, 2, "--out", out).succeeds()
    assert float(re.findall(r"accuracy (\S+)%", job.stdout)[-1]) > 90
    assert math.isclose(rate(out), 0.02 * 0.95**2)
