import os
import signal

import pytest

from harness.images import write_idx
from harness.jobs import ROOT, Launcher, first_lines
from harness.llamas import write_examples, write_llama
from harness.mirror import serve_data_sets
from tools.hosts import NoNamespaces, two_hosts

# A shell's background job ignores SIGINT, and so would every script that the tests launch.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def launch(tmp_path, request):
    launcher = Launcher(tmp_path, hardware=bool(request.node.get_closest_marker("hardware")))
    yield launcher
    launcher.close()


@pytest.fixture(scope="module")
def launch_once(tmp_path_factory):
    """For a run that several tests of a module look at."""
    launcher = Launcher(tmp_path_factory.mktemp("shared"))
    yield launcher
    launcher.close()


@pytest.fixture
def hosts(tmp_path, launch):
    with two_hosts(tmp_path) as pair:
        yield pair
        launch.close()


@pytest.fixture
def mirror(tmp_path):
    with serve_data_sets(tmp_path) as served:
        yield served


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """607 training images, which is 25 steps of 24 and a tail, and 101 test images."""
    return write_idx(tmp_path_factory.mktemp("small"), 607, 101)


@pytest.fixture(scope="session")
def small_text(tmp_path_factory):
    return first_lines(
        ROOT / "rnn_rpc/sample_data/sentences.txt", 200, tmp_path_factory.mktemp("small")
    )


@pytest.fixture(scope="session")
def small_table(tmp_path_factory):
    """A header and 757 rows: 151 to hold out, and 25 steps of 24 with a tail."""
    return first_lines(
        ROOT / "ddp_rpc/sample_data/topics.csv", 758, tmp_path_factory.mktemp("small")
    )


@pytest.fixture(scope="session")
def llama_job(tmp_path_factory):
    """The flags of a small job with clipping, for a tied or an untied model."""
    directory = tmp_path_factory.mktemp("llamas")
    words = [
        "--data",
        write_examples(directory / "examples.jsonl", 170),
        "--seq_len",
        32,
        "--lr",
        0.002,
    ]
    words += [
        "--global_batch_size",
        13,
        "--steps",
        6,
        "--eval_every",
        3,
        "--warmup_steps",
        2,
        "--clip",
        0.5,
    ]
    models = [
        write_llama(directory / str(tied), tie_word_embeddings=tied) for tied in (False, True)
    ]
    return lambda tied=True: ["--model", models[tied], *words]


@pytest.hookimpl(tryfirst=True)  # Before -m makes its choice.
def pytest_collection_modifyitems(items):
    for item in items:
        if {"launch", "launch_once", "clone"} & set(
            item.fixturenames
        ) and not item.get_closest_marker("quick"):
            item.add_marker("thorough")
        chosen = item.get_closest_marker("ci_cases")
        if chosen and item.callspec.id not in chosen.args and not item.get_closest_marker("quick"):
            item.add_marker("exhaustive")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(NoNamespaces):
        report.outcome, report.longrepr = "skipped", (*item.location[:2], str(call.excinfo.value))
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, with NO_SKIPS set: {report.longrepr[2]}",
        )
    return report
