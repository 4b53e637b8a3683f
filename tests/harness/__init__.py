"""Launch the real scripts, watch them, and compare what they wrote."""

import pytest

pytest.register_assert_rewrite("harness.results")
