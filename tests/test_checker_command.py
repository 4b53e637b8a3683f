"""script_checker's command line, its failures, and what it says when it cannot check."""

import textwrap

import pytest

from harness.checker import CHECK, check, with_status
from harness.planted import FAULTS, JOIN, SAMPLE, SET_DEVICE, SHARE, write_script

MISTAKES = {
    "no script": (["torchrun", "train.py"], "no file torchrun"),
    "share": (["--processes", 3, SAMPLE, "--size={share:64}"], "{share:64} needs a number that 3"),
    "steps": (["--steps", 1, SAMPLE], "--steps"),
    "processes": (["--processes", 0, SAMPLE], "--processes"),
    "timeout": (["--timeout", "nan", SAMPLE], "--timeout"),
    "report over a file": (["--json", SAMPLE, SAMPLE], "not an earlier report"),
    "ignore": (["--ignore", "speed", SAMPLE], "--ignore"),
    "report nowhere": (["--json", "missing/report.json", SAMPLE], "cannot write"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_one_line(mistake, launch):
    words, cause = MISTAKES[mistake]
    assert launch.python(CHECK, *words).refuses(cause).status == 2


def test_a_crash_gets_the_scripts_own_traceback(launch, tmp_path):
    edits = {"        optimizer.step()": "        optimizer.step()\n        1 / (rank - 1)"}
    job, report = check(launch, write_script(tmp_path / "project", "contrastive", edits))
    assert job.refuses("the script failed").status == 2
    assert 'File "train.py"' in job.output and "ZeroDivisionError" in job.output
    assert "Connection" not in job.output  # Rank 0's error, from losing its peer.
    assert len(with_status(report, "not checked")) == 10


def test_a_spawned_rank_is_not_torn_down_while_gloo_runs(launch, tmp_path):
    """The abort stands in for that of gloo's thread, which happens only now and then."""
    late = "class Late:\n    def __del__(self, abort=os.abort):\n        abort()\n\n\n"
    edits = {"def work(": f"{late}def work(", "    dist.barrier()": "    sys.late = Late()"}
    job, _ = check(launch, write_script(tmp_path / "project", "spawned", edits), *SHARE)
    assert job.status == 0


def test_a_crash_of_the_simulation_is_not_blamed_on_the_script(launch, tmp_path):
    edits = {"        optimizer.step()": "        torch.cuda.CUDAGraph().capture_begin()"}
    job, _ = check(launch, write_script(tmp_path / "project", "contrastive", edits))
    assert job.refuses("simulated GPU could not", "may well be right").status == 2


def test_a_warning_and_an_ignored_fault_leave_the_status_at_0(launch, tmp_path):
    late = {SET_DEVICE + JOIN: JOIN + SET_DEVICE}
    script = write_script(tmp_path / "project", "loader", late, FAULTS["no set_epoch"].edits)
    job, report = check(launch, script, *SHARE, flags=["--ignore", "samples"])
    assert job.status == 0 and with_status(report, "not checked") == {"samples"}
    assert [finding["level"] for finding in report["device"]["findings"]] == ["warning"]
    assert "0 faults, 1 warning, 9 ok" in job.output


@pytest.mark.parametrize(
    "words", [["-m", "package.train"], ["package/train.py"]], ids=["-m", "file"]
)
@pytest.mark.ci_cases("-m")
def test_a_module_with_a_relative_import(words, launch, tmp_path):
    edits = {"import torch\n": "from .widths import WIDTH\nimport torch\n", "(6, 4)": "(6, WIDTH)"}
    script = write_script(tmp_path / "package", "contrastive", edits, FAULTS["no step"].edits)
    script.with_name("widths.py").write_text("WIDTH = 4")
    job = launch.python(CHECK, *words, cwd=tmp_path).ends()
    assert job.status == 1 and "(package/train.py:" in job.output


@pytest.mark.exhaustive
def test_hydra(launch, tmp_path):
    script = write_script(tmp_path / "project", "loader", {"int(sys.argv[1])": "config.batch"})
    start = 'import hydra\n@hydra.main(".", "config", version_base=None)\ndef main(config):\n'
    script.write_text(f"{start}{textwrap.indent(script.read_text(), '    ')}main()\n")
    script.with_name("config.yaml").write_text("batch: 1")
    job, report = check(launch, script, "batch={share:24}")
    assert job.status == 0 and len(with_status(report, "ok")) == 10


def test_a_check_whose_part_of_pytorch_is_gone_is_left_out(launch, tmp_path):
    gone = {"code": "import torch.utils.data._utils.fetch as fetch; del fetch._MapDatasetFetcher"}
    _, report = check(launch, write_script(tmp_path / "project", "contrastive"), patch=gone)
    assert with_status(report, "ok") == {"collectives", "learning", "replicas"}
    assert "_MapDatasetFetcher" in report["samples"]["detail"]


def test_a_script_that_trains_nothing_does_not_pass(launch, tmp_path):
    (tmp_path / "idle.py").write_text("print('No data, so nothing to do.')")
    job, report = check(launch, tmp_path / "idle.py")
    assert job.refuses("without a step").status == 2 and "No data" in job.output
    assert not with_status(report, "ok")


def test_arguments_stay_text_and_the_scripts_modules_are_its_own(launch, tmp_path):
    words = ["a b", "$(touch x)", "{not ours}", "--steps"]
    start = f"import sys, checker, check\nassert sys.argv[2:] == {words} and checker.X == check.X\n"
    start += "assert sys.argv[1] == __import__('os').environ['WORLD_SIZE']\n"
    script = write_script(
        tmp_path / "a project", "contrastive", {"import torch\n": f"{start}import torch\n"}
    )
    for name in ("checker.py", "check.py"):
        script.with_name(name).write_text("X = 1")
    job, report = check(launch, script, "{processes}", *words, flags=["--processes", 3])
    assert job.status == 0 and "3 ranks" in report["one_process"]["detail"]


def test_it_says_which_flag_gets_further(launch, tmp_path):
    script = write_script(tmp_path / "project", "loader", {"start, 4)": "start, 10**9)"})
    job, report = check(launch, script, 4, flags=["--steps", 10])
    assert job.status == 0 and with_status(report, "ok") == {
        *("device", "collectives", "learning", "replicas", "randomness")
    }
    assert "{share:" in report["one_process"]["detail"]
    for name in ("samples", "evaluation", "saving", "resume"):
        assert "--steps 58" in report[name]["detail"]

    job, report = check(launch, script, "{share:8}", flags=["--steps", 58])
    assert len(with_status(report, "ok")) == 10


@pytest.mark.exhaustive
def test_a_script_that_insists_on_two_gpus_gets_them(launch, tmp_path):
    edits = {SET_DEVICE: f"if torch.cuda.device_count() < 2:\n    sys.exit()\n{SET_DEVICE}"}
    _, report = check(launch, write_script(tmp_path / "project", "loader", edits), *SHARE)
    assert len(with_status(report, "ok")) == 10


def test_a_model_that_was_only_tried_out_and_a_printed_speed_raise_no_alarm(launch, tmp_path):
    """The first is garbage that Python has not collected. The second changes as a score would."""
    tried = "__import__('gc').disable()\ntried = nn.Sequential(nn.Linear(1, 1))\n"
    tried += "tried(torch.ones(1, 1)).backward()\ntried.cycle = [tried]\ndel tried\n"
    speed = ':.4f} | {world_size * 1e3 + correct:,.0f} rows/s")'
    edits = {"start = 0\n": f"{tried}start = 0\n", ':.4f}")': speed}
    job, report = check(launch, write_script(tmp_path / "project", "loader", edits), *SHARE)
    assert job.status == 0 and len(with_status(report, "ok")) == 10


def test_a_flag_for_the_run_after_a_kill(launch, tmp_path):
    edits = {'os.path.exists("snapshot.pt")': '"--resume" in sys.argv'}
    script = write_script(tmp_path / "project", "loader", edits)
    job, report = check(launch, script, *SHARE, "{resumed:--resume}")
    assert job.status == 0 and report["resume"]["status"] == "ok"


def test_the_newest_whole_save_is_named_after_a_kill(launch, tmp_path):
    edits = {'sorted(out.glob("epoch-*.pt"))': "sys.argv[3:]"}
    half_written = FAULTS["newest save is half written"].edits
    script = write_script(tmp_path / "project", "images", edits, half_written)
    job, report = check(launch, script, *SHARE, "{out}", "{newest:{out}/epoch-*.pt}")
    assert job.status == 0 and "resumed from step 6" in report["resume"]["detail"]


UNCERTAIN = {
    "padding that happens not to count": (
        "loader",
        {"range(rank, len(test), world_size)": "DistributedSampler(test)"},
        "evaluation",
        "masks them",
    ),
    "weights clamped at each step": (
        "contrastive",
        {"optimizer.step()": "optimizer.step()\n        model.module.weight.data.mul_(0.99)"},
        "learning",
        "such as a clamp",
    ),
    "a save by each node": (
        "contrastive",
        {
            "dist.barrier()": 'if __import__("os").environ["LOCAL_RANK"] == "0":\n'
            '    torch.save({}, "model.pt")\ndist.barrier()'
        },
        "saving",
        "its own disk",
    ),
    "noise in the model": (
        "contrastive",
        {"queries @": "(queries + torch.randn(queries.shape)) @"},
        "one_process",
        "random numbers",
    ),
    "no seed": (
        "windows",
        {
            "torch.manual_seed(1 + rank)\n": "",
            '    torch.set_rng_state(state["random"][rank][0])\n': "",
        },
        "resume",
        "sets no seed",
    ),
    "entropy": (
        "loader",
        {"torch.manual_seed(epoch * world_size + rank)": "torch.seed()"},
        "resume",
        "differ even without a kill",
    ),
    "rate scaled on purpose": (
        "contrastive",
        {"(), 0.1)": "(), 0.1 * world_size)"},
        "one_process",
        "lr 0.2 on 2 ranks",
    ),
    "a layer cut off": (
        "by_hand",
        {"student(inputs) -": "student[2](student[:2](inputs).detach()) -"},
        "learning",
        "no gradient reached",
    ),
    "a milestone that was not reached": (
        "loader",
        {"1 / (1 + epoch)": "0.1 ** (epoch // 30)", "scheduler.load_state_dict(": "print("},
        "resume",
        "last_epoch is [0]",
    ),
    "never in training mode": (
        "loader",
        {"    model.train()\n": "    model.eval()\n"},
        "evaluation",
        "Unless you meant that",
    ),
    "a part in evaluation mode": (
        "windows",
        {"raw.train()": "raw.train().block.eval()", "first = 0": "first = 0\nraw.block.eval()"},
        "evaluation",
        "Unless you meant that",
    ),
    "targets that are not shifted": (
        "windows",
        {"rows[:, :-1], rows[:, 1:]": "rows, rows"},
        "learning",
        "autoencoder",
    ),
    "local SGD": (
        "by_hand",
        {
            "dist.all_reduce(weight.grad)\n            weight.grad /= world_size": "pass",
            "    total =": "    for weight in student.parameters():\n"
            "        dist.all_reduce(weight.data, dist.ReduceOp.AVG)\n    total =",
        },
        "replicas",
        "equal again",
    ),
}


@pytest.mark.parametrize("case", UNCERTAIN)
@pytest.mark.ci_cases("noise in the model", "no seed", "local SGD")
def test_what_may_be_meant_is_neither_ok_nor_a_fault(case, launch, tmp_path):
    name, edits, uncertain, reason = UNCERTAIN[case]
    job, report = check(launch, write_script(tmp_path / "project", name, edits), *SHARE)
    assert report[uncertain]["status"] == "not checked" and reason in report[uncertain]["detail"]
    assert job.status == 0


def test_the_summary_counts_a_check_with_a_warning_once():
    from script_checker.checker.report import Finding, Verdict, summary

    warning = Finding("warning", "the scheduler is not saved")
    verdicts = {
        "resume": Verdict(warning, [warning]),
        "saving": Verdict(Finding("ok", "whole"), []),
    }
    assert summary(verdicts) == "0 faults, 1 warning, 1 ok, 0 not checked."


TRIES_A_MODEL_OUT = """
import sys, threading, time, weakref
import torch

def try_out():
    model = torch.nn.Linear(1, 1)
    looked = threading.Event()
    time.sleep = lambda _: (looked.set(), threading.Event().wait())  # The watcher's next sleep.
    looked.wait()
    return weakref.ref(model)

sys.exit("The model was freed." if try_out()() is None else "The model lives on.")
"""


def test_watching_keeps_none_of_the_scripts_objects_alive(launch, tmp_path):
    """A model that lingered on one rank alone would set the ranks' collectives apart."""
    script = tmp_path / "train.py"
    script.write_text(TRIES_A_MODEL_OUT)
    job, _ = check(launch, script)
    assert "The model was freed." in job.output
