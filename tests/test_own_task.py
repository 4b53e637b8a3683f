"""What users change in task.py works, or is refused in one line.

Nothing is overwritten or ignored.
"""

import json
import re

import pytest
import torch

from harness.jobs import LESSON_1, LESSON_2, LESSON_3, LESSON_4, LESSON_5, SERIES
from harness.results import assert_close, assert_same_run, contents, metrics, snapshot
from harness.tasks import NESTED, own_task, readme_block, with_task

TWO_RATES = """
from torch.optim.optimizer import register_optimizer_step_pre_hook
register_optimizer_step_pre_hook(lambda o, *_: print("rates", *(g["lr"] for g in o.param_groups)))
def build_optimizer(args, model):
    groups = [{"params": model[0].parameters(), "lr": args.lr / 20}]
    groups += [{"params": model[2].parameters()}]
    return torch.optim.SGD(groups, args.lr)
def schedule(args, done):
    return 1 - done
"""
MAY_CHANGE = """
def add_arguments(parser, add=add_arguments):
    add(parser)
    parser.may_change("lr", "weight_decay")
"""
THREE_PARTS = """
Points.__getitem__ = lambda self, i: (self.x[i], torch.ones(6, dtype=torch.bool), self.y[i])
def forward(model, batch):
    x, mask, labels = batch
    return model(x * mask), labels
"""
AUGMENTED = """
import random, numpy
def noisy(self, index):
    noise = torch.randn(6) + numpy.random.normal() + (random.random() if index % 50 == 49 else 0)
    return self.x[index] + 0.1 * noise, self.y[index]
Points.__getitem__ = noisy
"""
WEIGHTED = """
def load_data(args):
    return Data(train := Points(607), Points(101), weights=1 + 3 * train.y)
"""
UNUSED = """
class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(6, 2), nn.Linear(6, 2)
    def forward(self, x):
        return self.used(x)
def build_model(args, facts):
    return Branches()
"""
FIND_UNUSED = """
def add_arguments(parser, add=add_arguments):
    add(parser)
    parser.set_defaults(find_unused_parameters=True)
"""
CHECKPOINTED = """
from torch.utils.checkpoint import checkpoint
class Twice(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        for _ in range(2):
            x = checkpoint(self[1], x, use_reentrant=REENTRANT).tanh()
        return self[2](x)
def build_model(args, facts):
    return Twice(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2))
"""
MASKED = """
def build_model(args, facts, build=build_model):
    (model := build(args, facts)).register_buffer("mask", torch.full((2,), -torch.inf))
    return model
"""
MIXUP_AND_BATCH_NORM = """
import numpy
def build_model(args, facts):
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
def forward(model, batch):
    return model(batch[0] * numpy.random.beta(9, 1)), batch[1]
"""
JOBS = {
    "three parts": [THREE_PARTS],
    "nested batches": [NESTED],
    "weights and augmentation": [WEIGHTED, AUGMENTED],
    "unused parameters": [UNUSED, FIND_UNUSED],
    "activation checkpointing": [CHECKPOINTED, "REENTRANT = False"],
    "a buffer of minus infinity": [MASKED],
}


@pytest.fixture
def run(launch, tmp_path):
    def start(changes, *words, lesson=LESSON_3, processes=2, **options):
        script = own_task(tmp_path, *changes) / lesson.name
        if lesson in (LESSON_1, LESSON_2):
            return launch.python(script, "--out", "out", *words, **options)
        return launch.torchrun(processes, script, "--out", "out", *words, **options)

    return start


def stopped_and_resumed(run, changes, tmp_path):
    options = dict(lesson=LESSON_5, processes=3)
    words = [2, "--accumulate", 2, "--batch_size", 4]
    run(changes, *words, "--out", "unbroken", **options).succeeds()
    run(changes, *words, fault={"do": ["SIGTERM"], "step": 30}, **options).fails()
    saved = snapshot(tmp_path / "out")["STEP"]
    # Another rank may have begun its next step by the time that the vote reaches it.
    assert saved in (30, 31)
    assert f"step {saved}" in run(changes, *words, "--workers", 1, **options).succeeds().stdout
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.ci_cases("nested batches", "weights and augmentation")
def test_it_equals_one_process_and_resumes_exactly(job, run, tmp_path):
    run(JOBS[job], 2, "--batch_size", 24, "--out", "one", lesson=LESSON_1).succeeds()
    stopped_and_resumed(run, JOBS[job], tmp_path)
    assert_close(tmp_path / "out", tmp_path / "one", 1e-4)
    assert metrics(tmp_path / "out")[-1]["test_accuracy"] > 0.8


@pytest.mark.quick
def test_batch_norm_and_numpy_in_the_loss_resume_exactly(run, tmp_path):
    stopped_and_resumed(run, [MIXUP_AND_BATCH_NORM], tmp_path)


def rates(job):
    return torch.tensor(
        [[float(a), float(b)] for a, b in re.findall(r"rates (\S+) (\S+)", job.stdout)]
    )


@pytest.mark.parametrize(
    "lesson", [LESSON_1, LESSON_3, LESSON_4, LESSON_5], ids=lambda path: path.stem
)
def test_each_group_keeps_its_own_rate_under_the_schedule(lesson, run):
    job = run([TWO_RATES], 1, lesson=lesson, processes=1).succeeds()
    factors = 1 - torch.arange(75) * 8 / 607
    torch.testing.assert_close(rates(job), torch.outer(factors, torch.tensor([0.005, 0.1])))


def test_a_new_rate_takes_effect_in_each_group_at_a_resume(run):
    run([TWO_RATES, MAY_CHANGE], 1, processes=1).succeeds()
    job = run([TWO_RATES, MAY_CHANGE], 2, "--lr", 0.4, processes=1).succeeds()
    assert (
        rates(job)[0].tolist() == pytest.approx([0.01, 0.2])
        and "--lr was 0.1, and is now 0.4" in job.stdout
    )


@pytest.mark.quick
def test_a_changed_setting_is_refused_or_takes_effect(run, tmp_path):
    run([], 1).succeeds()
    before = contents(out := tmp_path / "out")
    run([], 2, "--weight-decay", 0.5).refuses(
        "--weight_decay 0.0, not 0.5", 'may_change("weight_decay")'
    )
    assert contents(out) == before

    job = run([MAY_CHANGE], 2, "--weight_decay", 0.5).succeeds()
    assert "--weight_decay was 0.0, and is now 0.5" in job.stdout
    assert snapshot(out)["OPTIMIZER_STATE"]["param_groups"][0]["weight_decay"] == 0.5
    assert json.loads((out / "run.json").read_text())["settings"]["weight_decay"] == 0.5
    assert metrics(out)[1]["train_loss"] > metrics(out)[0]["train_loss"]

    new_flag = (
        "add_arguments = lambda p, add=add_arguments: "
        '(add(p), p.add_argument("--new", default="a"))'
    )
    run([MAY_CHANGE, new_flag], 3, "--new", "b").refuses("--new None, not b")
    run([MAY_CHANGE, new_flag], 3).succeeds()


@pytest.mark.quick
def test_changed_data_is_noticed(run, launch, tmp_path):
    def relabelled(length, where="True"):
        return f"""
import os
def build(self, length, build=Points.__init__):
    build(self, length)
    self.y = 1 - self.y if length == {length} and {where} else self.y
Points.__init__ = build
"""

    run([AUGMENTED], 1).succeeds()
    before = contents(tmp_path / "out")
    run([AUGMENTED, relabelled(607)], 2).refuses(
        "snapshot.pt is from other data (sample[1] differs)"
    )
    run([AUGMENTED, WEIGHTED], 2).refuses("the sampling weight differs")
    run([AUGMENTED, relabelled(101, "os.environ['RANK'] == '1'")], 2).refuses(
        "rank 1 has other data"
    )
    assert contents(tmp_path / "out") == before
    said = run([AUGMENTED, relabelled(101)], 2).succeeds().stdout
    assert "held-out data has changed" in said and "by its length and 64 samples" in said


def test_any_score_is_recorded_and_one_that_is_not_a_number_stops_nothing(run, launch, tmp_path):
    scores = """
import numpy
def scores(totals, count):
    loss = totals["loss"] / count
    return {"test_loss": loss, "test_rmse": numpy.float32(0.5), "f1": float("nan")}
"""
    for epochs in (1, 2):
        job = run([scores], epochs, "--tensorboard").succeeds()
    assert "| rmse 0.5000 | f1 nan |" in job.stdout and "--lr" not in job.output
    assert [(row["test_rmse"], row["f1"]) for row in metrics(tmp_path / "out")] == [(0.5, None)] * 2
    launch.python(SERIES.parent / "tools/plot_metrics.py", "out", "--picture", "p.svg").succeeds()
    assert "test_rmse" in (tmp_path / "p.svg").read_text()


def test_ones_own_broken_pipe_keeps_its_traceback(run):
    job = run(["def load_data(args): raise BrokenPipeError('my database')"]).fails()
    assert "BrokenPipeError: my database" in job.output and "in load_data" in job.output
    assert not job.errors


STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(Points(99))
def load_data(args):
    return Data(Stream(), Points(9))
"""
SCHEDULER = """
def build_optimizer(args, model, build=build_optimizer):
    return torch.optim.lr_scheduler.StepLR(build(args, model), 10).optimizer
"""
PLATEAU = """
def build_optimizer(args, model, build=build_optimizer):
    global scheduler
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(build(args, model), patience=0)
    return scheduler.optimizer
def losses(model, batch, each=losses):
    scheduler.step(1.0)
    return each(model, batch)
"""
MISTAKES = {
    "a stream": (STREAM, "IterableDataset", "__len__ and __getitem__", "recipes/stream.py"),
    "a loader": (
        "load_data = lambda args: Data(torch.utils.data.DataLoader(Points(9)), Points(9))",
        ".dataset",
    ),
    "too few weights": (
        "load_data = lambda args: Data(Points(99), Points(9), weights=[1, 2])",
        "each of the 99",
    ),
    "a mean": ("losses = lambda *a, each=losses: each(*a).mean()", "shape []", 'reduction="none"'),
    "broadcast losses": (
        "losses = lambda *a, each=losses: each(*a) + torch.zeros(8, 1)",
        "shape [8, 8]",
    ),
    "totals of samples": (
        "totals = lambda *a: {'loss': losses(*a), 'right': 0}",
        "Sum over the samples",
        "PerSample",
    ),
    "totals that change shape": (
        "totals = lambda *a, others=totals: others(*a) | {'each': losses(*a)}",
        "totals() gave 'each' the shapes",
    ),
    "rows of samples in batches of one length": (
        "totals = lambda *a, others=totals: others(*a) | {'each': losses(*a)}\n"
        "load_data = lambda args: Data(Points(99), Points(32))",
        "PerSample",
    ),
    "too few rows": (
        "from support.data import PerSample\n"
        "totals = lambda *a, others=totals: others(*a) | {'each': PerSample(losses(*a)[1:])}",
        "7 rows for 8 samples",
    ),
    "two losses": ("losses = lambda *a, each=losses: (each(*a), each(*a))", "recipes/gan.py"),
    "a plateau scheduler": (PLATEAU, "recipes/plateau.py"),
    "a score called step": (
        "scores = lambda *a: {'test_loss': 1, 'step': 2}",
        "a score is called step",
    ),
    "a list as a score": (
        "scores = lambda *a: {'test_loss': 1, 'each': [1, 2]}",
        "cannot log each",
    ),
    "an object as a fact": (
        "load_data = lambda args: Data(Points(99), Points(9), facts={'a': F})",
        "the facts",
    ),
    "a scheduler": (SCHEDULER, "would be overwritten", "schedule()"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_one_line(name, run):
    change, *phrases = MISTAKES[name]
    run([change], 1).refuses(*phrases)


def test_the_readmes_own_data_learns_and_survives_a_signal_to_every_process(launch, tmp_path):
    folder = with_task(tmp_path, (SERIES / "task.py").read_text() + readme_block("class Stripes"))
    words = [2, folder / LESSON_4.name, 2]
    launch.torchrun(*words, "--out", "unbroken").succeeds()
    job = launch.torchrun(*words, "--out", "out", fault={"do": ["pause"], "step": 5})
    job.wait_for("fault")
    job.signal_workers("SIGTERM")  # Loader workers too, as Slurm does.
    (tmp_path / "go").touch()
    assert re.search(r"saved at step [56]\.", job.fails().stdout)
    launch.torchrun(*words, "--out", "out").succeeds()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    assert metrics(tmp_path / "out")[-1]["test_accuracy"] > 0.9

    with_task(
        tmp_path,
        (folder / "task.py").read_text().replace("image, index % 2", "image, 1 - index % 2"),
    )
    launch.torchrun(*words, "--out", "out").refuses("other data")


def test_the_readmes_lines_keep_an_average_of_the_weights(launch, tmp_path):
    script = own_task(tmp_path) / LESSON_3.name
    build, update, restore, save = (
        line.split("  #")[0] for line in readme_block("state.ema =").splitlines()
    )
    source = script.read_text()
    for anchor, line in (
        ("    restore(state, snapshots, args)\n", build),
        ("        out.log_epoch(progress)\n", update),
        ("    state.progress = snapshots.resume(", restore),
        ("    snapshots.save(snapshot)\n", save),
    ):
        assert source.count(anchor) == 1
        source = source.replace(anchor, f"{re.match(' *', anchor)[0]}{line}\n{anchor}")
    script.write_text(source)
    for epochs, out in ((3, "unbroken"), (1, "out"), (3, "out")):
        launch.torchrun(2, script, epochs, "--out", out).succeeds()
    averages = [snapshot(tmp_path / out)["EMA_STATE"] for out in ("out", "unbroken")]
    torch.testing.assert_close(*averages, atol=0, rtol=0)
    assert averages[0]["n_averaged"] == 3

    script.write_text(source.replace(save, 'snapshot["EMA_STATE"] = state.ema'))
    before = contents(tmp_path / "out")["snapshot.pt"]
    launch.torchrun(2, script, 4, "--out", "out").refuses("EMA_STATE could not be loaded again")
    assert contents(tmp_path / "out")["snapshot.pt"] == before


def test_a_task_without_predict_gets_one_line(launch, tmp_path):
    folder = with_task(tmp_path, (SERIES / "task.py").read_text() + "\ndel predict\n")
    launch.python(folder / "predict.py", "out", "an input").refuses("task.py has no predict")
