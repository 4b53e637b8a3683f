"""script_checker harms nothing, bounds every wait, and leaves no process."""

import io
import os
import signal

import pytest

from harness.checker import CHECK, check, with_status
from harness.jobs import listening_addresses, until
from harness.planted import write_script

LAST_LINE = "dist.barrier()"
HARMS = {
    "open": ('open("notes.txt", "w")', "overwrite notes.txt"),
    "append": ('open("data/rows.jsonl", "a")', "change data/rows.jsonl"),
    "torch.save": ('torch.save(1, "notes.txt")', "overwrite notes.txt"),
    "safetensors": ('from safetensors.torch import save_file; save_file({}, "notes.txt")', "notes"),
    "replace": ('open(f"{rank}", "w"); os.replace(f"{rank}", "notes.txt")', "overwrite notes.txt"),
    "move": ('shutil.move("data", "elsewhere")', "move data/rows.jsonl"),
    "remove": ('os.remove("../beside.txt")', "beside.txt"),
    "rmtree": ('shutil.rmtree("data", ignore_errors=True)', "delete data/rows.jsonl"),
    "absolute": ('shutil.rmtree(os.environ["PROJECT"])', "delete"),
    "caught": ('\ntry:\n    os.remove("notes.txt")\nexcept BaseException:\n    pass', "notes.txt"),
    "child": (
        "subprocess.run([sys.executable, \"-c\", \"open('notes.txt', 'w')\"])",
        "overwrite notes.txt",
    ),
}


def ending_with(code, tmp_path):
    """A right script that then runs this code, in a project with some files of the user's."""
    edits = {LAST_LINE: f"import os, shutil, subprocess, sys, time\n{code}\n{LAST_LINE}"}
    script = write_script(tmp_path / "home/project", "contrastive", edits)
    script.with_name("notes.txt").write_text("mine")
    (tmp_path / "home/beside.txt").write_text("mine too")
    return script


def everything_in(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.ci_cases("torch.save", "replace", "remove", "rmtree", "absolute", "caught")
def test_a_script_is_stopped_before_it_harms_a_file(harm, launch, tmp_path):
    code, words = HARMS[harm]
    script = ending_with(code, tmp_path)
    before = everything_in(tmp_path / "home")
    job, report = check(launch, script, env={"PROJECT": script.parent, "TORCH_HOME": tmp_path})
    assert job.refuses("was stopped", words).status == 2
    assert len(with_status(report, "not checked")) == 10
    assert everything_in(tmp_path / "home") == before


def test_new_files_are_gone_afterwards_wherever_they_were_written(launch, tmp_path):
    code = """
assert open("../beside.txt").read() == "mine too" and len(os.listdir("large")) >= 300
here = os.path.dirname(os.path.realpath(__file__))
for directory in ("data", "large", "new", "..", here, here + "/made/deep", sys.argv[1]):
    os.makedirs(directory, exist_ok=True)
    with open(f"{directory}/{rank}.txt", "x") as file:  # So each trial must start without it.
        file.write("the script's")
os.replace(f"{here}/{rank}.txt", f"{here}/renamed-{rank}.txt")
"""
    script = ending_with(code, tmp_path)
    script.with_name("large").mkdir()
    for number in range(300):
        (script.parent / f"large/image-{number}").touch()
    (tmp_path / "temporary").mkdir()
    before = everything_in(tmp_path / "home")
    job, _ = check(launch, script, "{out}", env={"TMPDIR": tmp_path / "temporary"})
    assert job.status == 0
    assert everything_in(tmp_path / "home") == before
    assert not list(tmp_path.glob("temporary/checker-*"))


def test_a_frozen_rank_is_shown(launch, tmp_path):
    script = ending_with("if rank == 1:\n    time.sleep(3600)", tmp_path)
    job, report = check(launch, script, flags=["--timeout", 15])
    lines = script.read_text().splitlines()
    assert job.status == 1 and with_status(report, "fault") == {"collectives"}
    detail = report["collectives"]["detail"]
    assert f"rank 0 was in barrier at train.py:{lines.index(LAST_LINE) + 1}" in detail
    assert f"rank 1 was idle at train.py:{lines.index('    time.sleep(3600)') + 1}" in detail


@pytest.mark.exhaustive
def test_a_rank_that_is_only_slow_is_no_fault(launch, tmp_path):
    script = ending_with("while rank == 1:\n    pass", tmp_path)
    job, report = check(launch, script, flags=["--timeout", 15])
    assert job.refuses("Raise --timeout", "train.py:").status == 2
    assert not with_status(report, "fault")


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.ci_cases("SIGINT", "SIGKILL")
def test_it_listens_only_on_loopback_and_leaves_nothing(name, launch, tmp_path):
    os.mkfifo(tmp_path / "pids")
    code = f"""
helper = subprocess.Popen(["sleep", "3600"])
with open("{tmp_path}/pids", "w") as pipe:
    pipe.write(f"{{os.getpid()}} {{helper.pid}} ")
time.sleep(3600)
"""
    script = ending_with(code, tmp_path)
    pipe = os.open(tmp_path / "pids", os.O_RDWR | os.O_NONBLOCK)
    job = launch.python(CHECK, script, cwd=script.parent, env={"TMPDIR": tmp_path})
    pids = []

    def all_started():
        assert job.status is None, job
        with open(pipe, "rb", buffering=0, closefd=False) as file:
            pids.extend(map(int, (file.read(100) or b"").split()))
        return len(pids) == 4

    until(all_started, "both ranks")
    os.close(pipe)
    assert listening_addresses([job.pid, *pids]) == {"127.0.0.1"}
    os.kill(job.pid, getattr(signal, name))
    assert "Traceback" not in job.fails().output
    until(lambda: not any(map(is_alive, pids)), "the ranks and their helpers to go", 30)
    assert name == "SIGKILL" or not list(tmp_path.glob("checker-*"))


def test_a_record_that_is_finished_during_a_read_stays_whole(monkeypatch):
    monkeypatch.syspath_prepend(CHECK.parent)
    from checker.trial import read_new

    class Growing(io.BytesIO):
        rest = b'"rank": 0, "step": 1, "where": ""}\n'

        def readinto(self, buffer):
            count = super().readinto(buffer)
            if count == 0:
                self.grow()
            return count

        def read(self, size=-1):
            content = super().read(size)
            self.grow()
            return content

        def grow(self):
            self.seek(-self.write(self.rest), os.SEEK_CUR)
            self.rest = b""

    file = io.BufferedReader(Growing(b'{"kind": "step", "pid": 7, '))
    records = read_new(file) + read_new(file)
    assert [(record.kind, record.step) for record in records] == [("step", 1)]
