"""Every script on a simulated accelerator, and proof that the simulator finds mistakes."""

import json
import re
import shutil

import pytest
import torch

from harness import jobs
from harness.jobs import (
    BATCH_UPDATE,
    HOSTED,
    HYBRID,
    LAUNCHER,
    LESSON_1,
    LESSON_2,
    LESSON_3,
    RNN,
    SPARSE,
    all_succeed,
)
from harness.llamas import SGD, assert_same_model
from harness.results import assert_close, metrics
from harness.tasks import NESTED, READY, own_task, ready_task

PLAIN = ["--optimizer", "sgd", "--dropout", 0]
# Each script's processes on two nodes, the ranks that compute on a device, and its arguments.
SCRIPTS = {
    LESSON_3: ([1, 2], [0, 1, 2], [1, "--data", "{images}", *PLAIN]),
    jobs.LESSON_4: ([1, 2], [0, 1, 2], [1, "--data", "{images}", *PLAIN, "--save_every_steps", 2]),
    jobs.LESSON_5: (
        [1, 2],
        [0, 1, 2],
        [1, "--data", "{images}", *PLAIN, "--accumulate", 2, "--clip", 1],
    ),
    RNN: (
        [1, 1],
        [0, 1],
        ["--epochs", 1, "--data", "{text}", "--hidden_size", 16, "--bptt", 5, *PLAIN],
    ),
    HYBRID: ([1, 3], [0, 1, 2], ["--epochs", 1, "--data", "{table}", "--table_rows", 2048, *PLAIN]),
    jobs.ALL_TO_ALL: (
        [1, 2],
        [0, 1, 2],
        ["--epochs", 1, "--data", "{table}", "--table_rows", 2048, *PLAIN],
    ),
    jobs.LOCAL_SGD: (
        [1, 2],
        [0, 1, 2],
        ["--epochs", 1, "--data", "{images}", "--sync_every", 2, *PLAIN],
    ),
    HOSTED: ([1, 1], [0], ["--epochs", 1, "--data", "{images}", *PLAIN]),
    BATCH_UPDATE: ([2, 1], [1, 2], ["--epochs", 1, "--data", "{images}", *PLAIN]),
}
PREDICTORS = {
    LESSON_3: ["predict.py", jobs.SERIES / "sample_data/images/bag.png"],
    RNN: ["generate.py"],
    HYBRID: ["predict.py", "{table}"],
}


@pytest.fixture
def fill(small, small_text, small_table):
    return lambda words: [
        str(w).format(images=small, text=small_text, table=small_table) for w in words
    ]


def on_two_nodes(launch, layout, script, *words):
    each = [{"simulated": {"devices": 2, "first": 2 * node}} for node in range(2)]
    return all_succeed(launch.nodes(layout, script, *words, each=each))


def events(finished):
    by_rank = {}
    for line in re.findall(r"sim: (\{.*\})", "".join(job.output for job in finished)):
        by_rank.setdefault(json.loads(line)["rank"], []).append(json.loads(line))
    return by_rank


def assert_set_up_in_order(finished, expected, backend="simccl"):
    """`expected` gives the device of each rank that should have one."""
    by_rank = events(finished)
    for rank, index in expected.items():
        names = [event["event"] for event in by_rank[rank]]
        assert names.index("set_device_index") < names.index("init_process_group"), (
            "the device was set too late"
        )
        assert "default_backend" in names[: names.index("init_process_group")]
        assert by_rank[rank][names.index("init_process_group")]["backend"] == backend
        groups = [event for event in by_rank[rank] if event.get("backend") == "simccl"]
        assert all(group["bound"] == index for group in groups), (
            "a group is not bound to its device"
        )
        used = {event["index"] for event in by_rank[rank] if "index" in event}
        assert "compute" in names and used == {index}, f"rank {rank} used the wrong device"
    assert all(
        "index" not in event for rank in by_rank.keys() - expected.keys() for event in by_rank[rank]
    )


def expected_devices(layout, ranks):
    nodes = [range(layout[0]), range(layout[0], sum(layout))]
    return {rank: i for node in nodes for i, rank in enumerate(r for r in node if r in ranks)}


def test_no_script_is_left_out():
    scripts = {path for folder in jobs.WITH_SUPPORT for path in (jobs.ROOT / folder).glob("*.py")}
    predictors = {script.with_name(words[0]) for script, words in PREDICTORS.items()}
    tested = {*SCRIPTS, *predictors, LESSON_1, LESSON_2, LAUNCHER, SPARSE}
    tested |= {jobs.MINIMAL, jobs.ONE_FILE}
    tested |= {
        jobs.ROOT / "llm_finetune" / name
        for name in ("finetune.py", "dpo.py", "grpo.py", "chat.py")
    }  # In test_finetune_devices.py.
    tested |= {*jobs.LLM_LESSONS, jobs.CONTEXT, jobs.EXPERT, jobs.LLM / "generate.py"}
    assert {path for path in scripts if '"__main__"' in path.read_text()} == tested
    assert not any(
        re.search("cuda|nccl", path.read_text(), re.I) for path in jobs.ROOT.glob("*_series/*.py")
    )


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_two_launchers_match_the_cpu(script, fill, launch, tmp_path):
    layout, ranks, words = SCRIPTS[script]
    launch.torchrun(sum(layout), script, *fill(words), "--out", "cpu").succeeds()
    finished = on_two_nodes(launch, layout, script, *fill(words), "--out", "sim")
    assert_set_up_in_order(
        finished,
        expected_devices(layout, ranks),
        "gloo" if "rpc_setup" in script.read_text() else "simccl",
    )
    assert_close(tmp_path / "sim", tmp_path / "cpu", 1e-5)
    assert metrics(tmp_path / "sim")[0]["test_loss"] == pytest.approx(
        metrics(tmp_path / "cpu")[0]["test_loss"], 1e-4
    )

    if script in PREDICTORS:
        name, *more = fill(PREDICTORS[script])
        on_cpu = launch.python(script.with_name(name), "cpu", *more).succeeds()
        on_device = launch.python(
            script.with_name(name), "cpu", *more, simulated={"devices": 1}
        ).succeeds()
        assert on_device.stdout == on_cpu.stdout and events([on_device])


@pytest.mark.parametrize("recipe", jobs.RECIPES, ids=lambda path: path.stem)
@pytest.mark.ci_cases("contrastive", "gan")
def test_a_recipe_moves_from_the_cpu_to_devices(recipe, launch, tmp_path):
    words = [recipe, "--optimizer", "sgd", "--eval_every", 2, "--out"]
    launch.torchrun(1, *words, "cpu", "--steps", 2).succeeds()
    shutil.copytree(tmp_path / "cpu", tmp_path / "sim")
    launch.torchrun(1, *words, "cpu", "--steps", 4).succeeds()
    finished = on_two_nodes(launch, [1, 2], *words, "sim", "--steps", 4)
    assert_set_up_in_order(finished, expected_devices([1, 2], range(3)))
    assert_close(tmp_path / "sim", tmp_path / "cpu", 1e-5)


def test_lessons_1_and_2_match_the_cpu(small, launch, tmp_path):
    words = [1, "--data", small, *PLAIN]
    launch.python(LESSON_1, *words, "--batch_size", 64, "--out", "cpu").succeeds()
    job = launch.python(
        LESSON_1, *words, "--batch_size", 64, "--out", "one", simulated={"devices": 2}
    ).succeeds()
    assert "device sim:0" in job.stdout
    job = launch.python(LESSON_2, *words, "--out", "two", simulated={"devices": 2}).succeeds()
    assert "device sim:0 | backend simccl | world size 2" in job.stdout
    by_process = {}
    # The ranks are not in the environment from the start.
    for event in sum(events([job]).values(), []):
        by_process.setdefault(event["pid"], []).append((event["event"], event.get("index")))
    assert {event["bound"] for event in sum(events([job]).values(), []) if "bound" in event} == {
        0,
        1,
    }
    workers = sorted(
        calls for calls in by_process.values() if ("init_process_group", None) in calls
    )
    assert [[call for call in calls if call[0] != "default_backend"] for calls in workers] == [
        [("set_device_index", i), ("init_process_group", None), ("compute", i)] for i in range(2)
    ]
    for out in ("one", "two"):
        assert_close(tmp_path / out, tmp_path / "cpu", 1e-4)


@pytest.mark.parametrize(
    ("nodes", "script", "flags"),
    [
        ([1, 2], jobs.FSDP, []),
        ([2, 2], jobs.FSDP, ["--replicas", 2]),
        ([2, 2], jobs.TENSOR, []),
        ([2, 2], jobs.PIPELINE, ["--tp", 2]),
        ([2, 2], jobs.CONTEXT, []),
    ],
    ids=["fsdp", "hybrid", "tensor", "pipeline", "context"],
)
@pytest.mark.ci_cases("fsdp", "pipeline", "context")
def test_a_llama_moves_between_the_cpu_and_devices(
    nodes, script, flags, llama_job, launch, tmp_path
):
    words = [*llama_job(), "--save_every_steps", 2, "--out"]
    launch.python(jobs.ALONE, *words, "cpu").succeeds()
    shutil.copytree(tmp_path / "cpu/snapshots/step-4", tmp_path / "sim/snapshots/step-4")
    finished = on_two_nodes(launch, nodes, script, *words, "sim", "--save_every_steps", 1, *flags)
    assert_set_up_in_order(finished, expected_devices(nodes, range(4)))
    assert_same_model(tmp_path / "sim", tmp_path / "cpu", 1e-4)


def test_experts_move_from_the_cpu_to_devices(small_text, launch, tmp_path):
    words = [jobs.EXPERT, "--data", small_text, "--seq_len", 16, "--steps", 4, *SGD]
    words += ["--save_every_steps", 2, "--out"]
    launch.torchrun(1, *words, "cpu", "--ep", 1).succeeds()
    shutil.copytree(tmp_path / "cpu/snapshots/step-2", tmp_path / "sim/snapshots/step-2")
    finished = on_two_nodes(launch, [2, 2], *words, "sim")
    assert_set_up_in_order(finished, expected_devices([2, 2], range(4)))
    assert_same_model(tmp_path / "sim", tmp_path / "cpu", 1e-4)


def test_one_llama_process_matches_the_cpu(llama_job, launch, tmp_path):
    texts = []
    for out, probes in (("cpu", {}), ("sim", {"simulated": {"devices": 1}})):
        assert (
            f"device {out}"
            in launch.python(jobs.ALONE, *llama_job(), "--out", out, **probes).succeeds().stdout
        )
        texts.append(
            launch.python(jobs.LLM / "generate.py", "cpu", "--tokens", 9, **probes)
            .succeeds()
            .stdout
        )
    assert_same_model(tmp_path / "sim", tmp_path / "cpu", 1e-4)
    assert texts[0] == texts[1]


def test_minimal_matches_the_cpu(launch, tmp_path):
    words = ["--batch_size", 16, "--out"]
    launch.torchrun(3, jobs.MINIMAL, 2, *words, "cpu").succeeds()
    launch.torchrun(3, jobs.MINIMAL, 1, *words, "sim").succeeds()
    finished = on_two_nodes(launch, [1, 2], jobs.MINIMAL, 2, *words, "sim")
    assert_set_up_in_order(finished, {0: 0, 1: 0, 2: 1})
    both = [torch.load(tmp_path / out / "snapshot.pt", "cpu") for out in ("sim", "cpu")]
    torch.testing.assert_close(*(one["MODEL_STATE"] for one in both), atol=1e-5, rtol=0)


def test_one_file_matches_the_cpu(launch, tmp_path):
    launch.torchrun(3, jobs.ONE_FILE, 1, "--out", "cpu").succeeds()
    assert_set_up_in_order(
        on_two_nodes(launch, [1, 2], jobs.ONE_FILE, 1, "--out", "sim"), {0: 0, 1: 0, 2: 1}
    )
    assert_close(tmp_path / "sim", tmp_path / "cpu", 1e-5)


@pytest.mark.parametrize("name", READY)
@pytest.mark.ci_cases("text")
def test_the_ready_tasks_match_the_cpu(name, launch, tmp_path):
    folder, words = ready_task(name, tmp_path)
    words = [2, folder / jobs.LESSON_5.name, 1, *words, *PLAIN, "--workers", 0]
    launch.torchrun(*words, "--out", "cpu").succeeds()
    launch.torchrun(*words, "--out", "sim", simulated={"devices": 2}).succeeds()
    assert_close(tmp_path / "sim", tmp_path / "cpu", 1e-4)
    predict = [folder / "predict.py", "cpu", *READY[name].inputs]
    assert launch.python(*predict, simulated={"devices": 1}).succeeds().stdout


def test_any_nest_of_tensors_reaches_the_device(launch, tmp_path):
    lesson = own_task(tmp_path, NESTED) / LESSON_3.name
    launch.torchrun(2, lesson, 1, "--out", "cpu").succeeds()
    launch.torchrun(2, lesson, 1, "--out", "sim", simulated={"devices": 2}).succeeds()
    assert_close(tmp_path / "sim", tmp_path / "cpu", 1e-5)


def test_a_snapshot_moves_between_kinds_of_device(small, launch, tmp_path):
    words = ["--data", small, "--model", "mlp", "--dropout", 0]
    launch.torchrun(2, LESSON_3, 3, *words, "--out", "cpu").succeeds()
    for done, device in enumerate(["sim", "cpu", "sim"]):
        more = ["--device", device, "--out", "both"]
        job = launch.torchrun(
            2, LESSON_3, done + 1, *words, *more, simulated={"devices": 2}
        ).succeeds()
        assert f"device {device}" in job.stdout and re.findall(r"epoch (\d) \|", job.stdout) == [
            str(done + 1)
        ]
    assert_close(tmp_path / "both", tmp_path / "cpu", 1e-5)


def test_a_hosted_model_spans_two_devices(small, launch, tmp_path):
    words = [HOSTED, "--epochs", 1, "--data", small, "--dropout", 0]
    launch.torchrun(2, *words, "--out", "cpu").succeeds()
    job = launch.torchrun(
        2, *words, "--num_gpus", 2, "--out", "sim", simulated={"devices": 2}
    ).succeeds()
    assert {event["index"] for event in events([job])[0] if event["event"] == "compute"} == {0, 1}
    assert_close(tmp_path / "sim", tmp_path / "cpu", 1e-4)


def test_the_sparse_benchmark(launch, tmp_path):
    words = [
        "--table_rows",
        500,
        "--steps",
        5,
        "--warm_up",
        0,
        "--trainer",
        "ddp",
        "ddp_sparse_rpc",
    ]
    launch.torchrun(3, SPARSE, *words, "--out", "cpu").succeeds()
    assert_set_up_in_order(
        on_two_nodes(launch, [2, 1], SPARSE, *words, "--out", "sim"), {1: 0, 2: 0}, "gloo"
    )
    cpu, sim = (
        json.loads((tmp_path / out / "benchmark.json").read_text())["trainers"]
        for out in ("cpu", "sim")
    )
    assert sim["ddp_sparse_rpc"]["weight_difference"] < 1e-6
    assert sim["ddp_sparse_rpc"]["last_loss"] == pytest.approx(
        cpu["ddp_sparse_rpc"]["last_loss"], 1e-5
    )


@pytest.mark.parametrize("processes", [1, 2, 4])
def test_four_devices_are_sliced_without_gap_or_overlap(processes, launch):
    job = launch.torchrun(
        processes, LAUNCHER, "--json", "--megabytes", 1, simulated={"devices": 4}
    ).succeeds()
    ranks = json.loads(job.stdout)["ranks"]
    assert [device for rank in ranks for device in rank["devices"]] == [
        f"sim:{i}" for i in range(4)
    ]
    for rank, calls in events([job]).items():
        assert [f"sim:{e['index']}" for e in calls if e["event"] == "compute"] == ranks[rank][
            "devices"
        ]


def test_the_cluster_check_on_two_nodes(launch):
    assert_set_up_in_order(
        on_two_nodes(launch, [2, 2], LAUNCHER, "--megabytes", 1), {0: 0, 1: 1, 2: 0, 3: 1}
    )


def test_layouts_that_do_not_fit(launch, fill):
    launch.torchrun(3, LAUNCHER, simulated={"devices": 4}).refuses(
        "cannot be shared equally", "1 or 2 or 4"
    )
    one = {"simulated": {"devices": 1}}
    launch.torchrun(2, LAUNCHER, **one).refuses("more processes than devices")
    launch.torchrun(2, LESSON_3, **one).refuses(
        "2 processes on this node, but it has 1 sim", "--nproc-per-node 1"
    )
    launch.python(LESSON_2, "--world_size", 2, **one).refuses("--world_size 1")
    for job in launch.nodes([1, 1], LAUNCHER, **one):
        job.refuses("ranks 0 and 1 are on one device")
    for job in launch.nodes([1, 1], LESSON_3, each=[one, {}]):
        job.refuses("different devices (cpu, sim)")
    launch.torchrun(2, RNN, "--device", "sim", **one).refuses(
        "2 processes on this node need a device"
    )
    launch.torchrun(2, HOSTED, "--device", "sim", "--num_gpus", 2, **one).refuses("--num_gpus 1")
    job = launch.torchrun(2, RNN, *fill(SCRIPTS[RNN][2]), **one).succeeds()
    assert "Using the CPU, because 2 processes" in job.stdout and "epoch 1 | train" in job.stdout


SET_DEVICE = re.search(r"    if device.type != .*\n.*set_device_index.*\n", LESSON_3.read_text())[0]
MISTAKES = {
    "dropped .to(device)": (
        LESSON_3,
        [("data.facts).to(device)", "data.facts)")],
        "expected all tensors on one device",
    ),
    "a total left on the CPU": (
        LESSON_3,
        [
            ("torch.zeros((), device=device)", "torch.zeros(())"),
            ("loss.detach(),", "loss.detach().cpu(),"),
        ],
        "cpu tensor entered",
    ),
    "RANK for LOCAL_RANK": (
        LESSON_3,
        [("args.device, local_rank,", 'args.device, int(__import__("os").environ["RANK"]),')],
        "invalid device",
    ),
    "float64 on the device": (
        LESSON_3,
        [("torch.zeros((), device=device)", "torch.zeros((), dtype=torch.float64, device=device)")],
        "no float64",
    ),
    "set-up calls swapped": (
        LESSON_3,
        [(SET_DEVICE, ""), ("\n\ndef mean_count(", f"{SET_DEVICE}\n\ndef mean_count(")],
        "set too late",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.exhaustive
def test_mistakes_are_caught(name, fill, launch, tmp_path):
    original, edits, symptom = MISTAKES[name]
    script, source = (
        shutil.copytree(original.parent, tmp_path / "copy") / original.name,
        original.read_text(),
    )
    for old, new in edits:
        assert source.count(old) == 1
        source = source.replace(old, new)
    script.write_text(source)
    layout, ranks, words = SCRIPTS[original]
    with pytest.raises(AssertionError) as caught:
        finished = on_two_nodes(launch, layout, script, *fill(words), "--timeout", 5)
        assert_set_up_in_order(finished, expected_devices(layout, ranks))
    assert symptom in str(caught.value) + "".join(job.output for job in launch.jobs)


BINDERS = {
    **{script: SCRIPTS[script] for script in (LESSON_3, jobs.LESSON_4, jobs.LESSON_5, HYBRID)},
    jobs.ONE_FILE: ([1, 1], [0, 1], [1]),
    SPARSE: ([2, 1], [1, 2], ["--table_rows", 500, "--steps", 2, "--trainer", "ddp"]),
}


def without_device_id(original, tmp_path):
    assert (source := original.read_text()).count("device_id=bound") == 1
    script = shutil.copytree(original.parent, tmp_path / "copy") / original.name
    script.write_text(source.replace("device_id=bound", "device_id=None"))
    return script


@pytest.mark.parametrize("script", BINDERS, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.exhaustive
def test_a_dropped_device_id_is_caught(script, fill, launch, tmp_path):
    layout, ranks, words = BINDERS[script]
    with pytest.raises(AssertionError) as caught:
        finished = on_two_nodes(launch, layout, without_device_id(script, tmp_path), *fill(words))
        backend = "gloo" if "rpc_setup" in script.read_text() else "simccl"
        assert_set_up_in_order(finished, expected_devices(layout, ranks), backend)
    # Behind a server, the guess is wrong. Elsewhere it happens to be right, until the layout
    # changes.
    symptom = "entered a group on sim:1" if script == SPARSE else "not bound to its device"
    assert symptom in str(caught.value) + "".join(job.output for job in launch.jobs)


@pytest.mark.exhaustive
def test_a_dropped_device_id_breaks_a_layout_of_several_devices_a_process(launch, tmp_path):
    job = launch.torchrun(
        2, without_device_id(LAUNCHER, tmp_path), simulated={"devices": 4}
    ).fails()
    assert "a tensor on sim:2 entered a group on sim:1" in job.output


@pytest.mark.exhaustive
def test_tf32_is_what_would_break_promise_2(small, launch, tmp_path):
    words = [LESSON_3, 2, "--data", small, *PLAIN, "--batch_size", 24]
    launch.torchrun(1, *words, "--out", "cpu").succeeds()
    launch.torchrun(
        1, *words, "--out", "sim", simulated={"devices": 1}, env={"NVIDIA_TF32_OVERRIDE": None}
    ).succeeds()
    with pytest.raises(AssertionError):
        assert_close(tmp_path / "sim", tmp_path / "cpu", 1e-4)


@pytest.mark.exhaustive
def test_a_device_tensor_in_rpc_is_caught(fill, launch, tmp_path):
    copy = shutil.copytree(RNN.parent, tmp_path / "copy")
    (copy / "rnn.py").write_text(
        (copy / "rnn.py").read_text().replace("dropout(outputs).cpu()", "dropout(outputs)")
    )
    job = launch.torchrun(
        2, copy / "main.py", *fill(SCRIPTS[RNN][2]), simulated={"devices": 2}
    ).fails()
    assert "sim: a device tensor was" in job.output
