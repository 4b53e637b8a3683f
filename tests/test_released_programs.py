"""Programs written against the first release run on today's support/. See fixtures/README.md."""

import json
import shutil
import tarfile

import pytest

from harness.jobs import FOLDERS, LESSON_1, LESSON_2, LESSON_3, LESSON_4, LESSON_5, ROOT, SERIES
from harness.results import assert_close, assert_same_run, metrics, snapshot

FIXTURES = ROOT / "tests/fixtures"
RELEASED = [folder for folder in FOLDERS if folder != "llm_tutorial_series"]
JOBS = json.loads((FIXTURES / "jobs.json").read_text())
# Prints each public name that the old folder defined, and that is now missing or takes other arguments.
COMPARE_NAMES = """
import ast, importlib, inspect, pathlib, sys
old, new = map(pathlib.Path, sys.argv[1:])
sys.path.insert(0, str(new))
def compare(nodes, owner, where):
    for node in nodes:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        names = [n.id for t in targets if t for n in ast.walk(t) if isinstance(n, ast.Name)]
        for name in [node.name] if hasattr(node, "name") else names:
            if (name[0] == "_" and name != "__init__") or name in ("T", "P"):
                continue
            if not hasattr(owner, name) and name not in getattr(owner, "__annotations__", {}):
                print("missing", where, name)
            elif isinstance(node, ast.ClassDef):
                compare(node.body, getattr(owner, name), f"{where}.{name}")
            elif isinstance(node, ast.FunctionDef) and callable(getattr(owner, name)):
                before = [argument.arg for argument in node.args.args]
                now = list(inspect.signature(getattr(owner, name)).parameters.values())
                required = [p for p in now if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
                optional = len(node.args.defaults)
                if [p.name for p in now[: len(before)]] != before or len(required) > len(before) - optional:
                    print("changed", where, name)
for path in old.rglob("[a-z]*.py"):
    module = ".".join(path.relative_to(old).with_suffix("").parts)
    compare(ast.parse(path.read_text()).body, importlib.import_module(module), module)
print("compared")
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURES / "release-1.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def old_scripts(released, tmp_path):
    for folder in RELEASED:
        shutil.copytree(released / folder, tmp_path / folder, ignore=shutil.ignore_patterns("support"))
        shutil.copytree(ROOT / folder / "support", tmp_path / folder / "support")
    return lambda script: tmp_path / script.relative_to(ROOT)


@pytest.mark.parametrize("folder", RELEASED)
def test_every_released_name_is_still_there(folder, released, launch, tmp_path):
    (tmp_path / "compare.py").write_text(COMPARE_NAMES)
    assert launch.python("compare.py", released / folder, ROOT / folder).succeeds().stdout == "compared\n"


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("format-1/*.pt")))
def test_an_old_script_trains_and_resumes_as_it_did(name, old_scripts, launch, tmp_path):
    job = JOBS[name]
    for epochs in (1, 2):
        words = [*job["arguments"].format(epochs=epochs).split(), "--out", tmp_path / "out"]
        done = launch.torchrun(job["processes"], old_scripts(ROOT / job["script"]), *words, cwd=FIXTURES)
        assert ("Resuming from" in done.succeeds().stdout) == (epochs == 2)
    assert metrics(tmp_path / "out")[1]["test_loss"] == pytest.approx(
        job["next_test_loss"], rel=job.get("within", 1e-4)
    )


def test_the_other_old_scripts(old_scripts, small, launch, tmp_path):
    for lesson in (LESSON_1, LESSON_2):
        launch.python(old_scripts(lesson), 1, "--data", small, "--out", "old").succeeds()
        launch.python(lesson, 1, "--data", small, "--out", "new").succeeds()
        assert_close(tmp_path / "old", tmp_path / "new", 0)
    image, predict = SERIES / "sample_data/images/trouser.png", SERIES / "predict.py"
    for script, out in ((old_scripts(predict), "new"), (predict, "old")):
        assert launch.python(script, out, image).succeeds().stdout == "1\n"
    launch.torchrun(2, old_scripts(ROOT / "launcher_example/example.py"), "--megabytes", 1).succeeds()
    sparse = old_scripts(ROOT / "parameter_server/sparse_rpc_benchmark.py")
    launch.python(sparse, "--table_rows", 300, "--steps", 3).succeeds()


@pytest.mark.parametrize("lesson", [LESSON_3, LESSON_4, LESSON_5], ids=lambda path: path.stem)
def test_a_job_that_the_release_stopped_ends_the_same_in_todays_lesson(
    lesson, released, small, launch, tmp_path
):
    words = [2, "--data", small, "--batch_size", 8, "--schedule", "onecycle", "--out"]
    old, fault = released / lesson.relative_to(ROOT), {"do": ["SIGTERM"], "step": 30}
    launch.torchrun(3, old, *words, "unbroken").succeeds()
    launch.torchrun(3, old, *words, "out", fault=fault).fails()
    job = launch.torchrun(3, lesson, *words, "out").succeeds()
    assert "Resuming from" in job.stdout and "note:" not in job.stdout
    assert_close(tmp_path / "out", tmp_path / "unbroken", 0)


def test_an_old_lesson_still_stops_on_a_signal(old_scripts, small, launch, tmp_path):
    words = [3, old_scripts(LESSON_4), 2, "--data", small, "--batch_size", 8, "--out"]
    launch.torchrun(*words, "unbroken").succeeds()
    assert (
        "saved at step 8."
        in launch.torchrun(*words, "out", fault={"do": ["SIGTERM"], "step": 7}).fails().stdout
    )
    launch.torchrun(*words, "out").succeeds()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


def test_an_old_lesson_with_its_users_data_flag_and_two_rates(old_scripts, launch, tmp_path):
    script = old_scripts(LESSON_3)
    own = """
import os
points = [(torch.full((1, 4, 4), i / 99), (i + int(os.environ.get("SHIFT", 0))) % 2) for i in range(99)]
load_data = lambda args: ImageData(points, points, ["even", "odd"])
def build_optimizer(args, parameters):
    first, *rest = parameters
    groups = [{"params": [first], "lr": args.lr / 20}, {"params": rest}]
    return torch.optim.SGD(groups, args.lr, weight_decay=args.weight_decay)
parser = arguments()
parser.add_argument("--weight_decay", type=float, default=0)
parser.add_argument("--comment")
main(parser.parse())
"""
    script.write_text(script.read_text().split('if __name__ == "__main__":')[0] + own)
    launch.torchrun(2, script, 1, "--out", "out").succeeds()
    launch.torchrun(2, script, 2, "--out", "out", env={"SHIFT": 1}).refuses("other data")
    launch.torchrun(2, script, 2, "--out", "out", "--weight_decay", 1).refuses("--weight_decay")
    launch.torchrun(2, script, 2, "--out", "out", "--comment", "more", "--lr", 0.2).succeeds()
    groups = snapshot(tmp_path / "out")["OPTIMIZER_STATE"]["param_groups"]
    assert [group["lr"] for group in groups] == pytest.approx([0.01, 0.2])
