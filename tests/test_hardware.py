"""On a real accelerator: ./run_tests.sh -m hardware.

It has check_gpu.sh's checks, and a slower one.
"""

import pytest

from tools.gpu_check.machine import Machine, NotRun
from tools.gpu_check.main import ALL
from tools.gpu_check.promises import tuned

pytestmark = pytest.mark.hardware
CHECKS = ALL | {"compile": tuned("--compile")}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    try:
        found = Machine()
    except NotRun as reason:
        pytest.skip(str(reason))
    found.directory = tmp_path_factory.mktemp("hardware")
    return found


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_devices_present(name, machine):
    try:
        assert CHECKS[name](machine)
    except NotRun as reason:
        pytest.skip(str(reason))
    finally:
        machine.end_jobs()
