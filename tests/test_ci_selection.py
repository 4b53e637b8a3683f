"""Whatever is left to --all, CI keeps a real launch for each promise in each folder."""

import json
import subprocess
import sys

import pytest

from harness.jobs import FOLDERS, ROOT

SURVIVORS = "rpc_base::survivors_fail_with_no_launcher_to_end_them"
LOOPBACK = "rpc_base::plain_python_stays_on_loopback_and_idles_quietly"
# That each example learns is checked by run_distributed_examples.sh, which CI runs on every folder.
PROMISES = {
    "ddp_tutorial_series": {
        "equals one process": "new_interpreters::images[ddp_tutorial_series]",
        "survives a kill": "resume::killed_and_resumed_gives_the_same_bits",
        "does not hang": "lost_peers::a_frozen_worker",
        "one line for a mistake": "mistakes::one_line_from_real_interpreters_too",
        "loopback": "lessons::copied_alone_two_runs_share_a_host_and_stay_on_loopback",
    },
    "llm_tutorial_series": {
        "equals one process": "new_interpreters::llm_tutorial_series",
        "survives a kill": "llm_faults::a_kill_while_writing[step-4.tmp/__1]",
        "does not hang": "llm_faults::a_dead_or_frozen_rank_on_another_node[SIGSTOP-script1-0]",
        "one line for a mistake": "llm_faults::a_finished_job_is_left_alone_or_extended",
        "loopback": "llm_faults::training_goes_on_during_a_save",
    },
    "llm_finetune": {
        "equals one process": "finetune_models::it_equals_transformers_and_one_process[four]",
        "survives a kill": "finetune_faults::a_kill_and_a_signal_give_the_same_bits[lora]",
        "does not hang": "finetune_faults::a_frozen_rank_ends_the_job_which_stays_on_loopback",
        "one line for a mistake": "finetune_faults::another_size_mistakes_and_the_users_files",
        "loopback": "finetune_faults::a_frozen_rank_ends_the_job_which_stays_on_loopback",
    },
    "rnn_rpc": {
        "equals one process": "rnn::it_equals_one_process_with_clipping",
        "survives a kill": "rnn::killed_and_resumed_gives_the_same_bits[server]",
        "does not hang": f"{SURVIVORS}[SIGSTOP-trainer-rnn_rpc/main.py]",
        "one line for a mistake": "rpc_base::mistakes_in_starting",
        "loopback": f"{LOOPBACK}[rnn_rpc/main.py]",
    },
    "ddp_rpc": {
        "equals one process": "new_interpreters::ddp_rpc",
        "survives a kill": "hybrid::killed_and_resumed_gives_the_same_bits[server]",
        "does not hang": f"{SURVIVORS}[SIGSTOP-server-ddp_rpc/main.py]",
        "one line for a mistake": "rpc_base::mistakes_in_starting",
        "loopback": f"{LOOPBACK}[ddp_rpc/main.py]",
    },
    "parameter_server": {
        "equals one process": "new_interpreters::images[parameter_server]",
        "survives a kill": "parameter_server::sync_mode_resumes_to_the_same_bits",
        "does not hang": f"{SURVIVORS}[SIGSTOP-server-parameter_server/batch_update_server.py]",
        "one line for a mistake": "rpc_base::mistakes_in_starting",
        "loopback": f"{LOOPBACK}[parameter_server/batch_update_server.py]",
    },
    "launcher_example": {  # It saves nothing, so it has no kill to survive.
        "equals one process": "new_interpreters::launcher_example",
        "does not hang": "launcher::a_rank_that_never_arrives",
        "one line for a mistake": "launcher::differing_versions",
        "loopback": "launcher::one_machine_stays_on_loopback",
    },
    "script_checker": {  # It trains nothing itself.
        "does not hang": "checker_safety::a_frozen_rank_is_shown",
        "one line for a mistake": "checker_command::a_mistake_gets_one_line[no script]",
        "loopback": "checker_safety::it_listens_only_on_loopback_and_leaves_nothing[SIGKILL]",
    },
}
LIST_TESTS = """
import json, sys, pytest
class Lister:
    def pytest_collection_finish(self, session):
        marks = {i.nodeid: {m.name: m.args for m in i.iter_markers()} for i in session.items}
        with open(sys.argv[1], "w") as file:
            json.dump(marks, file, default=str, skipkeys=True)
sys.exit(pytest.main(["--collect-only", "-q", "-m", ""], plugins=[Lister()]))
"""


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    """Every test's marks, by its id."""
    path = tmp_path_factory.mktemp("collected") / "marks.json"
    command = [sys.executable, "-c", LIST_TESTS, path]
    subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True, timeout=400)
    return json.loads(path.read_text())


def test_every_promise_has_a_launch_and_every_chosen_case_exists(marks):
    assert list(PROMISES) == FOLDERS
    for folder, promises in PROMISES.items():
        for promise, test in promises.items():
            own = marks["tests/test_" + test.replace("::", ".py::test_")].keys()
            assert own & {"quick", "thorough"}, f"{folder}, {promise}: it launches nothing"
            assert not own & {"exhaustive", "slow", "hardware"}, f"{folder}, {promise}: not in CI"

    for test, own in marks.items():
        for case in own.get("ci_cases", []):
            assert f"{test.partition('[')[0]}[{case}]" in marks
