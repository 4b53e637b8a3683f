"""all_to_all.py and local_sgd.py give what their originals do, on a PyTorch that has no RPC."""

import pytest
import torch

from harness.jobs import ALL_TO_ALL, HYBRID, LESSON_3, LOCAL_SGD, ROOT, first_lines
from harness.results import assert_close, assert_same_run, metrics, snapshot, weights
from harness.tables import in_one_process

PLAIN = ["--optimizer", "sgd", "--dropout", 0]
# PyTorch's own DDP and optimizers import RPC while it exists, so they come first.
NO_RPC = {
    "code": "import sys, torch._dynamo\n"
    "del torch.distributed.rpc; sys.modules['torch.distributed.rpc'] = None\n"
    "torch.nn.parallel.distributed.RPC_AVAILABLE = False"
}


@pytest.fixture
def words(small, small_table):
    return {
        ALL_TO_ALL: [
            "--data",
            small_table,
            "--table_rows",
            4099,
            "--embedding_dim",
            16,
            "--epochs",
            2,
        ],
        LOCAL_SGD: ["--data", small, "--epochs", 2, "--sync_every", 4, "--outer_momentum", 0.5],
    }


@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.quick)])
@pytest.mark.ci_cases("3")
def test_all_to_all_equals_one_process_and_the_servers(ranks, words, launch, tmp_path):
    flags = [*words[ALL_TO_ALL], *PLAIN, "--batch_size", 24 // ranks, "--out"]
    launch.torchrun(ranks, ALL_TO_ALL, *flags, "out", patch=NO_RPC).succeeds()
    launch.torchrun(ranks + 1, HYBRID, *flags, "rpc").succeeds()
    for reference in (tmp_path / "rpc", in_one_process(tmp_path / "out").state_dict()):
        assert_close(tmp_path / "out", reference, 1e-4)
    ours, theirs = (metrics(tmp_path / out)[-1] for out in ("out", "rpc"))
    assert ours.keys() == theirs.keys() and (ours["step"], ours["test_count"]) == (50, 151)
    assert all(
        ours[n] == pytest.approx(theirs[n], abs=1e-4)
        for n in ("train_loss", "test_loss", "test_accuracy")
    )


def test_a_shard_that_no_batch_touches_and_a_rank_with_nothing_to_score(launch, tmp_path):
    (tmp_path / "t.csv").write_text("colour,label\n" + "red,a\nblue,b\n" * 12)
    (tmp_path / "few").mkdir()
    flags = [
        "--data",
        tmp_path / "t.csv",
        "--test_data",
        first_lines(tmp_path / "t.csv", 3, tmp_path / "few"),
    ]
    for optimizer in ("sgd", "adagrad"):
        more = ["--table_rows", 1026, "--batch_size", 2, "--dropout", 0, "--optimizer", optimizer]
        launch.torchrun(3, ALL_TO_ALL, *flags, *more, "--out", optimizer).succeeds()
        assert [
            shard.any() for shard in weights(tmp_path / optimizer)["table.weight"].chunk(3)
        ].count(False)
        assert metrics(tmp_path / optimizer)[-1]["test_count"] == 2
    assert_close(tmp_path / "sgd", in_one_process(tmp_path / "sgd").state_dict(), 1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.ci_cases("adagrad")
def test_the_two_take_turns_at_one_job(optimizer, words, small_table, launch, tmp_path):
    flags = [*words[ALL_TO_ALL], "--optimizer", optimizer, "--dropout", 0, "--out", "out"]
    for epochs, (ranks, script, batch) in enumerate(
        [(3, ALL_TO_ALL, 8), (3, HYBRID, 12), (2, ALL_TO_ALL, 12)], 1
    ):
        launch.torchrun(ranks, script, *flags, "--epochs", epochs, "--batch_size", batch).succeeds()
    launch.torchrun(
        2, HYBRID, *flags, "--epochs", 3, "--batch_size", 24, "--out", "unbroken"
    ).succeeds()
    if optimizer == "sgd":
        assert_close(tmp_path / "out", tmp_path / "unbroken", 1e-4)
    else:
        # Adagrad scales a tiny gradient up to a full step, so a few weights may round differently.
        ours, theirs = (snapshot(tmp_path / out)["OPTIMIZER_STATE"] for out in ("out", "unbroken"))
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0.01)
    assert (
        launch.python(HYBRID.with_name("predict.py"), "out", small_table)
        .succeeds()
        .stdout.count("\n")
        == 757
    )


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.quick)])
@pytest.mark.ci_cases("3")
def test_an_outer_step_at_every_step_is_ddp(ranks, small, launch, tmp_path):
    flags = ["--data", small, *PLAIN, "--batch_size", 24 // ranks, "--out"]
    launch.torchrun(ranks, LESSON_3, 2, *flags, "ddp").succeeds()
    launch.torchrun(
        ranks, LOCAL_SGD, "--epochs", 2, "--sync_every", 1, *flags, "out", patch=NO_RPC
    ).succeeds()
    assert_close(tmp_path / "out", tmp_path / "ddp", 1e-4)
    assert (metrics(tmp_path / "out")[-1]["step"], metrics(tmp_path / "out")[-1]["test_count"]) == (
        50,
        101,
    )


def test_the_outer_step_is_nesterovs_and_nothing_is_sent_between_meetings(small, launch, tmp_path):
    watch = "import torch.distributed as d; real = d.all_reduce\n"
    watch += "d.all_reduce = lambda t, *a, **k: (t.numel() > 99 and print('met'), real(t, *a, **k))"
    flags = [LOCAL_SGD, "--data", small, *PLAIN, "--epochs", 1, "--sync_every", 100, "--out"]
    job = launch.torchrun(2, *flags, "plain", patch={"code": watch}).succeeds()
    launch.torchrun(2, *flags, "outer", "--outer_lr", 0.7, "--outer_momentum", 0.9).succeeds()
    assert job.stdout.count("met") == 2  # Once, on each rank.
    ways = (
        state["momentum_buffer"] for state in snapshot(tmp_path / "outer")["OUTER_STATE"].values()
    )
    average = weights(tmp_path / "plain")
    expected = {
        name: average[name] + way - 0.7 * 1.9 * way for name, way in zip(average, ways, strict=True)
    }
    assert_close(tmp_path / "outer", expected, 1e-6)


both = pytest.mark.parametrize("script", [ALL_TO_ALL, LOCAL_SGD], ids=lambda path: path.stem)


@both
def test_a_kill_costs_no_bits(script, words, launch, tmp_path):
    launch.torchrun(3, script, *words[script], "--out", "unbroken").succeeds()
    launch.torchrun(
        3, script, *words[script], "--out", "out", fault={"do": ["SIGKILL"], "rank": 1, "step": 10}
    ).fails(30)
    assert (
        "Resuming" in launch.torchrun(3, script, *words[script], "--out", "out").succeeds().stdout
    )
    assert_same_run(tmp_path / "out", tmp_path / "unbroken")
    launch.torchrun(2, script, *words[script], "--out", "out", "--seed", 1).refuses("--seed")


@both
@pytest.mark.parametrize("blow", ["SIGKILL", "SIGSTOP"])
@pytest.mark.ci_cases("SIGKILL-local_sgd", "SIGSTOP-all_to_all")
def test_a_dead_or_frozen_node(script, blow, words, launch):
    jobs = launch.nodes(
        [1, 1], script, *words[script], "--timeout", 10, fault={"do": [blow], "rank": 1, "step": 2}
    )
    jobs[1].wait_for("fault in")
    jobs[0].loses_a_peer(frozen=blow == "SIGSTOP", seconds=30 if blow == "SIGKILL" else 55)


@pytest.mark.exhaustive
def test_the_runner_skips_what_needs_rpc_and_runs_the_rest(launch):
    job = launch.command(
        ROOT / "run_distributed_examples.sh", "rnn_rpc,ddp_rpc", patch=NO_RPC, forked={}
    ).succeeds()
    assert (
        job.stdout.endswith("2 passed, 0 failed, 3 skipped\n")
        and "this PyTorch has no RPC" in job.stdout
    )
