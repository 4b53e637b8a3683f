"""Notice a loss that is finite but far worse than it was, and say how to recover."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..runtime import say

GOOD_SNAPSHOT = "snapshot.good.pt"
LOSSES = {
    "train_loss": "the training loss had risen from {:.4g} to {:.4g}",
    "test_loss": "the held-out loss had risen from {:.4g} to {:.4g}, perhaps only by overfitting",
}
NONE_GOOD = "No snapshot has scored well yet, so you may have to start afresh, with another --out."


class Divergence:
    """Judges a run by its history, so that a restart comes to the same conclusion."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.problem = ""  # Empty while all is well.
        self.good_step = 0  # The last step at which the model is known to have been good.
        # Of the first step. The first epoch is compared with it.
        self.first_loss: float | None = None
        self.recovery_advice: Callable[[], str] = lambda: recovery_advice(Path(args.out))
        self._lowest: dict[str, float] = {}
        self._good_loss: float | None = None
        self._least_rise = 0.0
        self._rows_seen = 0
        self._warned_at = 0  # The number of rows then.

    def follow(self, history: list[dict[str, Any]]) -> None:
        """Judge the rows of metrics.jsonl that are new."""
        for row in history[self._rows_seen :]:
            losses = {name: row[name] for name in LOSSES if row.get(name) is not None}
            if problem := self._far_worse(losses):
                self.problem = self.problem or f"by step {row['step']}, {problem}"
            elif not self.problem or self._has_recovered(row["train_loss"]):
                self.problem = ""
                self._warned_at = 0
                self.good_step = max(self.good_step, row["step"])
                self._good_loss = row["train_loss"]
                self._lowest = {
                    name: min(loss, self._lowest.get(name, loss)) for name, loss in losses.items()
                }
                # A loss near zero can double by chance.
                self._least_rise = abs(history[0]["train_loss"]) / 10
        self._rows_seen = len(history)

    def _far_worse(self, losses: dict[str, float]) -> str:
        """Describes a loss that is over twice its lowest. Empty if there is none."""
        lowest = self._lowest
        least_rise = self._least_rise
        # One step's loss is noisy, so allow three times that.
        if not lowest and self.first_loss is not None:
            lowest = {"train_loss": self.first_loss}
            least_rise = 2 * abs(self.first_loss)
        for name, loss in losses.items():
            if name in lowest and loss - lowest[name] > max(abs(lowest[name]), least_rise):
                return LOSSES[name].format(lowest[name], loss)
        return ""

    def _has_recovered(self, loss: float) -> bool:
        """A model that only guesses has a steady loss too, about that of its first step."""
        if self._good_loss is not None:
            return loss <= self._good_loss
        return self.first_loss is None or loss < self.first_loss - abs(self.first_loss) / 10

    def is_well(self, loss_sum: float, count: int) -> bool:
        """Whether all is well, also by the training loss since the last evaluation."""
        return not self.problem and not (
            count and self._far_worse({"train_loss": loss_sum / count})
        )

    def warn(self, again: bool = False) -> None:
        """Once, unless `again` and there have been evaluations since."""
        if self.problem and (not self._warned_at or (again and self._warned_at < self._rows_seen)):
            say(f"note: this run is far worse than it was: {self.problem}. {self.advice()}")
            self._warned_at = self._rows_seen

    def advice(self) -> str:
        rates = [f"--{name}" for name in vars(self.args) if name == "lr" or name.endswith("_lr")]
        lower = " or ".join(rates) or "the learning rate"
        return (
            f"Lower {lower}, or look for NaN and other faults in the data. {self.recovery_advice()}"
        ).strip()


def recovery_advice(out: Path) -> str:
    """A lower rate alone cannot repair weights that were saved after they had exploded."""
    newest = out / "snapshot.pt"
    good = out / GOOD_SNAPSHOT
    if not newest.exists():
        return ""
    if not good.exists():
        return NONE_GOOD
    if good.samefile(newest):
        return ""
    return f"To resume from the last snapshot that scored well, first copy {good} over {newest}."
