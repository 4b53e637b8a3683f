"""Keep the weights of the best epoch in best.pt, and tell when a job has stopped getting better."""

from pathlib import Path
from typing import Any

from ..runtime import Parser, Percent, UsageError, count, say
from ..runtime.files import cannot_write, checksum, record_of
from .progress import Progress
from .run_directory import RunDirectory


class Best:
    """Tracks the best epoch. `scores` is an example of the task's, to check --best against."""

    def __init__(self, out: RunDirectory, scores: dict[str, Any]) -> None:
        self.out = out
        self.patience = out.args.patience
        wanted = out.args.best or (self.patience and "test_loss")
        self.goal = as_goal(wanted, scores) if wanted else None
        self.state: dict[str, Any] = {}  # For the snapshot.

    @staticmethod
    def add_arguments(parser: Parser) -> None:
        parser.add_argument(
            "--best", metavar="SCORE[:min|:max]", help="keep best.pt, by this score"
        )
        parser.add_argument(
            "--patience", type=count, help="stop after this many epochs with no new best"
        )
        parser.may_change("best", "patience")

    def resume(self, state: dict[str, Any], progress: Progress, weights: dict[str, Any]) -> None:
        """The loaded weights compete too, since they may have been trained without --best."""
        self.state = state
        just_evaluated = progress.history and progress.samples == 0
        if just_evaluated and progress.epochs_run < self.out.args.total_epochs:
            self.keep_if_better(progress, weights)

    def keep_if_better(self, progress: Progress, weights: dict[str, Any]) -> bool:
        if self.goal is None:
            return False
        name, _, way = self.goal.rpartition(":")
        if self.state.get("score") is None and self.state.get("goal") != self.goal:
            self.state = {"goal": self.goal, "epoch": progress.epochs_run - 1, "score": None}
        elif self.state["goal"] != self.goal:
            # best.pt competes with what its epoch scored by the new goal.
            self.state |= {
                "goal": self.goal,
                "score": progress.history[self.state["epoch"] - 1].get(name),
            }
        score = progress.history[-1].get(name)
        before = self.state["score"]
        if score is None or (
            before is not None and (score >= before if way == "min" else score <= before)
        ):
            return False
        self.state |= {"epoch": progress.epochs_run, "score": score}
        if self.out.writer:
            self._replace(self.out.path / "best.pt", weights)
        return True

    def _replace(self, path: Path, weights: dict[str, Any]) -> None:
        """Only the file that we chose by this goal is known to be worse. Any other is kept."""
        try:
            if path.exists() and self.state.get("file") != [self.goal, checksum(path).decode()]:
                record_of(path).unlink(missing_ok=True)
            self.out.save_checkpoint(weights, path.name)
            self.state["file"] = [self.goal, checksum(path).decode()]
        except OSError as error:
            raise cannot_write(path, error) from error

    def out_of_patience(self, progress: Progress) -> bool:
        if not self.patience or self.state.get("goal") != self.goal:
            return False
        if (waited := progress.epochs_run - self.state["epoch"]) >= self.patience:
            say(
                f"Stopping: {self.goal} was best at epoch {self.state['epoch']}. Raise --patience "
                "to carry on."
            )
        return waited >= self.patience


def as_goal(wanted: str, scores: dict[str, Any]) -> str:
    name, _, way = wanted.rpartition(":") if wanted.endswith((":min", ":max")) else (wanted, "", "")
    name = name if name in scores else f"test_{name}"  # As the epoch's line shows it.
    if name not in scores:
        raise UsageError(
            f"--best {wanted} is no score of this task. Choose from {', '.join(scores)}."
        )
    way = way or (
        "min" if name == "test_loss" else "max" if isinstance(scores[name], Percent) else ""
    )
    if not way:
        raise UsageError(
            f"--best {wanted} does not say which way is better. Give {name}:min or {name}:max."
        )
    return f"{name}:{way}"
