"""Programs written against a release run on today's support/. See fixtures/README.md."""

import json
import re
import shutil
import tarfile

import pytest

from harness.jobs import (
    ALL_TO_ALL,
    ALONE,
    LESSON_1,
    LESSON_2,
    LESSON_3,
    LESSON_4,
    LESSON_5,
    LLM,
    LLM_LESSONS,
    LOCAL_SGD,
    ROOT,
    SERIES,
    WITH_SUPPORT,
    with_value,
)
from harness.llamas import SENTENCES, assert_same_model, write_examples
from harness.results import assert_close, assert_same_run, metrics, snapshot

FIXTURES = ROOT / "tests/fixtures"
FIRST_FOLDERS = [folder for folder in WITH_SUPPORT if folder != LLM.name]
RELEASES = {1: FIRST_FOLDERS, 2: [*FIRST_FOLDERS, LLM.name]}
JOBS = json.loads((FIXTURES / "jobs.json").read_text())
both_releases = pytest.mark.parametrize("release", RELEASES, ids="release {}".format)


@pytest.fixture
def released(release, tmp_path):
    """The release's own code, with today's samples."""
    with tarfile.open(FIXTURES / f"release-{release}.tar.gz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    for folder in RELEASES[release]:
        (tmp_path / "released" / folder / "sample_data").symlink_to(ROOT / folder / "sample_data")
    return tmp_path / "released"


@pytest.fixture
def old_scripts(release, released, tmp_path):
    """Gives the release's version of a script, beside today's support/."""
    for folder in RELEASES[release]:
        own = shutil.ignore_patterns("support")
        shutil.copytree(released / folder, tmp_path / folder, symlinks=True, ignore=own)
        shutil.copytree(ROOT / folder / "support", tmp_path / folder / "support")
    return lambda script: tmp_path / script.relative_to(ROOT)


@pytest.mark.parametrize(
    ("release", "folder"), [(number, name) for number in RELEASES for name in RELEASES[number]]
)
def test_every_released_name_is_still_there(folder, released, launch):
    job = launch.python(FIXTURES / "compare_names.py", released / folder, ROOT / folder)
    assert job.succeeds().stdout == "compared\n"


def test_an_old_layout_still_has_six_fields():
    from llm_tutorial_series.support.layouts import Layout

    layout = Layout(8, 1, 2, 2, 4, 1)._replace(tp=1)
    assert [*layout] == [8, 1, 1, 2, 4, 1] and (layout.shares, layout.shards) == (4, 4)


def test_an_old_module_passes_on_a_changed_constant(launch, tmp_path):
    (tmp_path / "change.py").write_text(f"""
import sys
sys.path.insert(0, {str(SERIES)!r})
import support.printing
from support.runtime import printing
support.printing.SECONDS_BETWEEN_LINES = 0
support.printing.speaks = lambda: False
printing.say("silenced")
print(printing.SECONDS_BETWEEN_LINES)
""")
    assert launch.python("change.py").succeeds().stdout == "0\n"


@both_releases
@pytest.mark.ci_cases(
    "lesson3-release 1",
    "lesson5-release 2",
    "rnn_rpc-release 1",
    "ddp_rpc-release 2",
    "hosted-release 2",
    "batch_update-release 1",
)
@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("format-1/*.pt")))
def test_an_old_script_trains_and_resumes_as_it_did(name, old_scripts, launch, tmp_path):
    job = JOBS[name]
    for epochs in (1, 2):
        words = [*job["arguments"].format(epochs=epochs).split(), "--out", tmp_path / "out"]
        done = launch.torchrun(
            job["processes"], old_scripts(ROOT / job["script"]), *words, cwd=FIXTURES
        )
        assert ("Resuming from" in done.succeeds().stdout) == (epochs == 2)
    assert metrics(tmp_path / "out")[1]["test_loss"] == pytest.approx(
        job["next_test_loss"], rel=job.get("within", 1e-4)
    )


@both_releases
@pytest.mark.exhaustive
def test_the_other_old_scripts(old_scripts, small, launch, tmp_path):
    for lesson in (LESSON_1, LESSON_2):
        launch.python(old_scripts(lesson), 1, "--data", small, "--out", "old").succeeds()
        launch.python(lesson, 1, "--data", small, "--out", "new").succeeds()
        assert_close(tmp_path / "old", tmp_path / "new", 0)
    image, predict = SERIES / "sample_data/images/trouser.png", SERIES / "predict.py"
    for script, out in ((old_scripts(predict), "new"), (predict, "old")):
        assert launch.python(script, out, image).succeeds().stdout == "1\n"
    launch.torchrun(
        2, old_scripts(ROOT / "launcher_example/example.py"), "--megabytes", 1
    ).succeeds()
    sparse = old_scripts(ROOT / "parameter_server/sparse_rpc_benchmark.py")
    launch.python(sparse, "--table_rows", 300, "--steps", 3).succeeds()


@both_releases
@pytest.mark.parametrize("lesson", [LESSON_3, LESSON_4, LESSON_5], ids=lambda path: path.stem)
@pytest.mark.ci_cases("multinode-release 1", "multinode_tuned-release 2")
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


@both_releases
@pytest.mark.ci_cases("release 1")
def test_an_old_lesson_still_stops_on_a_signal(old_scripts, small, launch, tmp_path):
    words = [3, old_scripts(LESSON_4), 2, "--data", small, "--batch_size", 8, "--out"]
    launch.torchrun(*words, "unbroken").succeeds()
    job = launch.torchrun(*words, "out", fault={"do": ["SIGTERM"], "step": 7}).fails()
    assert re.search(r"saved at step [78]\.", job.stdout)
    launch.torchrun(*words, "out").succeeds()
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")


@pytest.mark.parametrize("release", [1])
def test_an_old_lesson_with_its_users_data_flag_and_two_rates(old_scripts, launch, tmp_path):
    script = old_scripts(LESSON_3)
    own = """
import os
shift = int(os.environ.get("SHIFT", 0))
points = [(torch.full((1, 4, 4), i / 99), (i + shift) % 2) for i in range(99)]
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


@pytest.mark.parametrize("release", [2])
@pytest.mark.parametrize("script", LLM_LESSONS, ids=lambda path: path.stem)
@pytest.mark.ci_cases("pipeline-2")
def test_a_released_language_model_lesson(
    script, released, old_scripts, llama_job, launch, tmp_path
):
    """Its snapshot ends in the same bits in the released script on today's support/.

    Today's script rounds differently: autograd now computes the gradient of its loss.
    """
    ranks = 1 if script.stem == "single_gpu" else 2
    # Completions begin with a word, so that both versions make the same tokens.
    halves = (sentence.partition(" ") for sentence in SENTENCES[:170] if " " in sentence)
    records = [{"prompt": first, "completion": space + rest} for first, space, rest in halves]
    (tmp_path / "words.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = [*with_value(llama_job(), "--data", "words.jsonl"), "--save_every_steps", 3, "--out"]
    launch.torchrun(ranks, released / script.relative_to(ROOT), *words, "unbroken").succeeds()
    for out, resumer, within in (("old", old_scripts(script), 0), ("new", script, 1e-5)):
        step = "snapshots/step-3"
        shutil.copytree(tmp_path / "unbroken" / step, tmp_path / out / step)
        job = launch.torchrun(ranks, resumer, *words, out).succeeds()
        assert "Resuming" in job.stdout and "its tokens" not in job.stdout
        assert_same_model(tmp_path / out, tmp_path / "unbroken", within)
    plans = [
        launch.python(each, "--plan", 4, "--model", "100m").succeeds().stdout.split("Python and")[0]
        for each in (released / script.relative_to(ROOT), old_scripts(script), script)
    ]
    assert "activations" in plans[0] and plans[1] == plans[2]
    # The release's activations left out a part of the head's gradients.
    assert re.sub("activations.*", "", plans[0]) == re.sub("activations.*", "", plans[1])


@pytest.mark.parametrize("release", [2])
def test_a_released_snapshot_whose_tokens_are_now_mended(released, llama_job, launch, tmp_path):
    """These prompts end within a word."""
    old = released / ALONE.relative_to(ROOT)
    launch.python(old, *llama_job(), "--steps", 2, "--out", "out").succeeds()
    other = with_value(llama_job(), "--data", write_examples(tmp_path / "other.jsonl", 99))
    launch.python(ALONE, *other, "--out", "out").refuses("other data")
    job = launch.python(ALONE, *llama_job(), "--out", "out").succeeds()
    assert "Resuming" in job.stdout and "note: the training text is the same" in job.stdout


@pytest.mark.parametrize("release", [2])
@pytest.mark.parametrize("script", [ALL_TO_ALL, LOCAL_SGD], ids=lambda path: path.stem)
@pytest.mark.ci_cases("local_sgd-2")
def test_a_released_script_without_rpc(
    script, released, old_scripts, small, small_table, launch, tmp_path
):
    """Its snapshot ends in the same bits in the released script and in today's."""
    words = {
        ALL_TO_ALL: ["--data", small_table, "--table_rows", 2048],
        LOCAL_SGD: ["--data", small, "--sync_every", 3, "--outer_momentum", 0.5],
    }[script]
    as_released = released / script.relative_to(ROOT)
    launch.torchrun(2, as_released, *words, "--epochs", 1, "--out", "out").succeeds()
    for out, resumer in (
        ("released run", as_released),
        ("old", old_scripts(script)),
        ("new", script),
    ):
        shutil.copytree(tmp_path / "out", tmp_path / out)
        job = launch.torchrun(2, resumer, *words, "--epochs", 2, "--out", out).succeeds()
        assert "Resuming" in job.stdout
        assert_same_run(tmp_path / out, tmp_path / "released run")
