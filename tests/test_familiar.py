"""Commands that people know from pytorch/examples.

The READMEs have the rest, and test_manual.py runs those.
"""

import pytest

from harness.images import write_idx
from harness.jobs import LESSON_1, LESSON_2, LESSON_3, LESSON_4, all_succeed
from harness.results import metrics, snapshot, weights


@pytest.fixture(scope="module")
def one_step(tmp_path_factory):
    return ["--data", write_idx(tmp_path_factory.mktemp("tiny"), 128, 10), "--model", "mlp"]


@pytest.mark.parametrize(
    "words", [[LESSON_1, 50, 10], [LESSON_2, 50, 10, "--batch_size", 32]], ids=["1", "2"]
)
@pytest.mark.ci_cases("1")
def test_lessons_under_python(words, one_step, launch, tmp_path):
    launch.python(*words, *one_step).succeeds()
    assert len(metrics(out := tmp_path / "runs" / words[0].stem)) == 50 and weights(out)


def test_lesson_3(one_step, launch, tmp_path):
    launch.python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc_per_node=2",
        LESSON_3,
        20,
        5,
        *one_step,
    ).succeeds()
    assert snapshot(tmp_path / "runs/multigpu_torchrun")["EPOCHS_RUN"] == 20


def test_lesson_4_on_torchruns_default_address(one_step, launch, tmp_path):
    launchers = [
        ["torch.distributed.run", f"--node-rank={node}", "--nnodes=2", "--nproc_per_node=2"]
        for node in (0, 1)
    ]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    all_succeed(
        [launch.python("-m", *words, LESSON_4, 20, 5, *one_step, env=env) for words in launchers]
    )
    assert [row["world_size"] for row in metrics(tmp_path / "runs/multinode")] == [4] * 20
