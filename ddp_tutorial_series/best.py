"""Keep the weights of the best epoch in best.pt, and tell when a job has stopped getting better."""

from typing import Any

from support.reporting import Progress
from support.runtime import Parser, Percent, UsageError, count, say
from support.saving import RunDirectory, checksum, record_of


class Best:
    """Tracks the best epoch. `scores` is an example of the task's, to check --best against."""

    def __init__(self, out: RunDirectory, scores: dict[str, Any]) -> None:
        self.out = out
        self.patience = out.args.patience
        wanted = out.args.best or (self.patience and "test_loss")
        self.goal = wanted and as_goal(wanted, scores)
        self.state: dict[str, Any] = {}  # For the snapshot.

    @staticmethod
    def add_arguments(parser: Parser) -> None:
        parser.add_argument("--best", metavar="SCORE[:min|:max]", help="keep best.pt, by this")
        parser.add_argument("--patience", type=count, help="most epochs with no new best")
        parser.may_change("best", "patience")

    def resume(self, state: dict[str, Any], progress: Progress, weights: dict[str, Any]) -> None:
        """The loaded weights compete too, since they may have been trained without --best."""
        self.state = state
        if 0 < progress.epochs_run < self.out.args.total_epochs and progress.samples == 0:
            self.keep_if_better(progress, weights)

    def keep_if_better(self, progress: Progress, weights: dict[str, Any]) -> bool:
        if not self.goal:
            return False
        name, _, way = self.goal.rpartition(":")
        if self.state.get("score") is None and self.state.get("goal") != self.goal:
            self.state = {"epoch": progress.epochs_run - 1, "score": None}
        elif self.state["goal"] != self.goal:  # best.pt competes with its score by the new goal.
            self.state["score"] = progress.history[self.state["epoch"] - 1].get(name)
        self.state["goal"] = self.goal
        score = progress.history[-1].get(name)
        before = self.state["score"]
        sign = 1 if way == "max" else -1
        if score is None or (before is not None and sign * score <= sign * before):
            return False
        self.state.update(epoch=progress.epochs_run, score=score)
        if self.out.writer:
            path = self.out.path / "best.pt"
            # Only the file that we chose by this goal is known to be worse. Any other is kept.
            if path.exists() and self.state.get("file") != [self.goal, checksum(path).decode()]:
                record_of(path).unlink(missing_ok=True)
            self.out.save_checkpoint(weights, path.name)
            self.state["file"] = [self.goal, checksum(path).decode()]
        return True

    def out_of_patience(self, progress: Progress) -> bool:
        if not self.patience or self.state.get("goal") != self.goal:
            return False
        epoch = self.state["epoch"]
        if progress.epochs_run - epoch < self.patience:
            return False
        say(f"Stopping: {self.goal} was best at epoch {epoch}. Raise --patience to carry on.")
        return True


def as_goal(wanted: str, scores: dict[str, Any]) -> str:
    name = wanted.removesuffix(":min").removesuffix(":max")
    way = wanted.removeprefix(name)
    name = name if name in scores else f"test_{name}"  # As the epoch's line shows it.
    if name not in scores:
        raise UsageError(f"--best {wanted} is no score here. Choose from {', '.join(scores)}.")
    if not (way or name == "test_loss" or isinstance(scores[name], Percent)):
        raise UsageError(f"--best needs to know which way is better: {name}:min or {name}:max.")
    return name + (way or (":min" if name == "test_loss" else ":max"))
