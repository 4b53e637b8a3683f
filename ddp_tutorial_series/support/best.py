"""Keep the weights of the best epoch in best.pt, and tell when a job has stopped getting better."""

from typing import Any

from .cli import Parser, count
from .errors import UsageError
from .printing import Percent, say
from .progress import Progress
from .run_directory import RunDirectory


class Best:
    """`scores` are any that the task has given, for their names."""

    def __init__(self, out: RunDirectory, scores: dict[str, Any]) -> None:
        self.out, self.patience = out, out.args.patience
        wanted = out.args.best or (self.patience and "test_loss")
        self.goal = as_goal(wanted, scores) if wanted else None
        self.state: dict[str, Any] = {}  # For the snapshot.

    @staticmethod
    def add_arguments(parser: Parser) -> None:
        parser.add_argument("--best", metavar="SCORE[:min|:max]", help="keep best.pt, by this score")
        parser.add_argument("--patience", type=count, help="stop after this many epochs with no new best")
        parser.may_change("best", "patience")

    def keep_if_better(self, progress: Progress, weights: dict[str, Any]) -> bool:
        if self.goal is None:
            return False
        name, _, way = self.goal.rpartition(":")
        if self.state.get("goal") != self.goal:  # Earlier epochs' weights are gone, so they cannot compete.
            self.state = {"goal": self.goal, "epoch": progress.epochs_run - 1, "score": None}
            if self.out.writer:
                self.out.set_aside("best.pt")
        score, before = progress.history[-1].get(name), self.state["score"]
        if score is None or (before is not None and (score >= before if way == "min" else score <= before)):
            return False
        self.state |= {"epoch": progress.epochs_run, "score": score}
        self.out.save_checkpoint(weights, "best.pt")
        return True

    def out_of_patience(self, progress: Progress) -> bool:
        if not self.patience or self.state.get("goal") != self.goal:
            return False
        if (waited := progress.epochs_run - self.state["epoch"]) >= self.patience:
            say(f"Stopping: {self.goal} was best at epoch {self.state['epoch']}. Raise --patience to carry on.")
        return waited >= self.patience


def as_goal(wanted: str, scores: dict[str, Any]) -> str:
    name, _, way = wanted.rpartition(":") if wanted.endswith((":min", ":max")) else (wanted, "", "")
    name = name if name in scores else f"test_{name}"  # As the epoch's line shows it.
    if name not in scores:
        raise UsageError(f"--best {wanted} is no score of this task. Choose from {', '.join(scores)}.")
    way = way or ("min" if name == "test_loss" else "max" if isinstance(scores[name], Percent) else "")
    if not way:
        raise UsageError(f"--best {wanted} does not say which way is better. Give {name}:min or {name}:max.")
    return f"{name}:{way}"
