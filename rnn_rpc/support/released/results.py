"""Now run_directory.py and finished_run.py."""

from argparse import Namespace
from typing import Any

from .finished_run import load_run, load_weights  # noqa: F401
from .printing import Percent
from .progress import Progress
from .run_directory import RunDirectory, require_finite  # noqa: F401


class Results(RunDirectory):
    def __init__(self, args: Namespace, facts: dict[str, Any], writer: bool = True, resumes: bool = False):
        super().__init__(args, {k: v for k, v in facts.items() if k != "fingerprints"}, writer, resumes)
        self.out, self.fingerprints = self.path, facts.get("fingerprints")

    def record(self, progress: Progress, scores: dict[str, Any]) -> None:
        shares = {name: Percent(score) for name, score in scores.items() if name == "test_accuracy"}
        progress.finish_epoch(**scores | shares)
        self.log_epoch(progress, unprinted=("max_staleness", "mean_staleness"))
