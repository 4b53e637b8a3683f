"""What is measured beside what. The runs of a comparison take turns, and only they are compared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from inputs import Inputs
from measure import Run

BATCH = 64
LESSON_3, LESSON_4, LESSON_5 = "multigpu_torchrun.py", "multinode.py", "multinode_tuned.py"


@dataclass
class Comparison:
    """The first run is ours. `targets` gives the speed, as a multiple of another run's, that it aims for."""

    title: str
    runs: dict[str, Run]
    targets: dict[str, float] = field(default_factory=dict)
    most_rounds: int | None = None


@dataclass
class Plan:
    inputs: Inputs
    device: str
    ranks: int

    def series(self, script: str, model: str, epochs: int, *more: Any, share: float = 1, ranks: int = 0) -> Run:
        ranks, data = ranks or self.ranks, self.inputs.images(share)
        flags = ["--data", data, "--model", model, "--batch_size", BATCH, "--device", self.device]
        return Run("ddp_tutorial_series", script, ranks, [epochs, *flags, *more], BATCH * ranks)

    def frameworks(self, model: str, epochs: int, usual: float, tuned: float, **more: float) -> Comparison:
        runs = {
            "lesson 3": self.series(LESSON_3, model, epochs),
            "usual recipe": self.series("peers/usual.py", model, epochs),
            "Accelerate": self.series("peers/with_accelerate.py", model, epochs),
            "Lightning": self.series("peers/with_lightning.py", model, epochs),
            "tuned Lightning": self.series("peers/with_lightning.py", model, epochs, "--tuned"),
            "limit": self.series("peers/limit.py", model, epochs),
        }
        targets = {"usual recipe": usual, "Accelerate": usual, "Lightning": usual, "tuned Lightning": tuned}
        return Comparison(f"Lesson 3, `{model}`", runs, targets | more)

    def mlp(self) -> Comparison:
        return self.frameworks("mlp", 2, usual=5, tuned=1.3)

    def cnn(self) -> Comparison:
        return self.frameworks("cnn", 1, usual=2.5, tuned=1.15, limit=0.9)

    def lesson4(self, model: str, share: float) -> Comparison:
        runs = {
            "lesson 4": self.series(LESSON_4, model, 3, share=share),
            "lesson 3": self.series(LESSON_3, model, 3, share=share),
        }
        return Comparison(f"Lesson 4, `{model}`", runs, {"lesson 3": 0.95})

    def table(self, script: str, share: float, epochs: int) -> Run:
        flags = ["--data", self.inputs.table(share), "--epochs", epochs, "--device", self.device]
        return Run("ddp_rpc", script, 3, flags, 64)

    def ddp_rpc(self) -> Comparison:
        runs = {"sparse": self.table("main.py", 1, 2), "dense": self.table("peers/dense_table.py", 1, 2)}
        return Comparison("`ddp_rpc`", runs, {"dense": 3})

    def server(
        self, script: str, model: str, *more: Any, share: float, trainers: int = 2, together: int = 2
    ) -> Run:
        flags = ["--data", self.inputs.images(share), "--model", model, "--batch_size", BATCH, "--epochs", 2]
        flags += ["--device", self.device, *more]
        return Run("parameter_server", script, trainers + 1, flags, BATCH * together)

    def batch_update(self, model: str, share: float) -> Comparison:
        runs = {
            "batch update": self.server("batch_update_server.py", model, share=share),
            "hosted model": self.server("peers/hosted_per_sample.py", model, share=share, together=1),
            "DDP": self.series(LESSON_3, model, 2, share=share),
        }
        return Comparison(f"`batch_update_server.py`, `{model}`", runs, {"hosted model": 3, "DDP": 0.9})

    def slow_trainer(self) -> Comparison:
        runs = {
            mode: self.server("peers/slow_trainer.py", "mlp", "--mode", mode, share=0.2, trainers=3, together=n)
            for mode, n in (("async", 1), ("sync", 3))
        }
        return Comparison("One of three trainers is slow", runs, {"sync": 1})

    def text(self, script: str, processes: int, share: float, *more: Any) -> Run:
        flags = ["--data", self.inputs.text(share), "--device", self.device, *more]
        return Run("rnn_rpc", script, processes, flags, 16 * 20)

    def rnn_rpc(self) -> Comparison:
        # The sample twice over has no word that occurs only once, so all its words are in the vocabulary.
        runs = {
            "split": self.text("main.py", 2, 2, "--epochs", 1),
            "one process": self.text("peers/rnn_alone.py", 1, 2, "--epochs", 1),
        }
        return Comparison("`rnn_rpc`", runs, {"one process": 0.95})

    def sparse_hook(self) -> Comparison:
        size = [
            "--table_rows",
            round(1e6 * self.inputs.scale),
            "--steps",
            max(2, round(50 * self.inputs.scale)),
        ]
        run = Run("parameter_server", "sparse_rpc_benchmark.py", 3, [*size, "--device", self.device])
        return Comparison("Sparse-gradient hook", {"hook": run}, {"ddp": 25, "ddp_sparse": 1})

    def two_ranks(self, model: str, share: float) -> Comparison:
        runs = {
            name: self.series(LESSON_3, model, 2, share=share, ranks=n)
            for name, n in (("2 ranks", 2), ("1 rank", 1))
        }
        return Comparison(f"Two ranks against one, `{model}`", runs)

    def snapshots(self) -> Comparison:
        runs = {
            "each epoch": self.series(LESSON_4, "cnn", 2, share=0.1),
            "each step": self.series(LESSON_4, "cnn", 2, "--save_every_steps", 1, share=0.1),
        }
        return Comparison("Snapshots", runs)

    def options(self) -> Comparison:
        options = ["--accumulate 4", "--compile", "--compress bf16", "--compress fp16", "--clip 1"]
        options += ["--precision bf16", "--precision fp16"]
        runs = {"no option": self.series(LESSON_5, "cnn", 2, share=0.1)}
        for option in options:  # Half precision can be a hundred times slower on a CPU.
            share = 0.01 if "precision" in option and self.device == "cpu" else 0.1
            runs[option] = self.series(LESSON_5, "cnn", 2, *option.split(), share=share)
        runs["--accumulate 4"].samples_a_step *= 4
        return Comparison("Lesson 5", runs, most_rounds=3)

    def to_90(self) -> Comparison:
        flags = ["--schedule", "onecycle", "--lr", 0.004, "--data", self.inputs.images(all_tests=True)]
        scripts = {"lesson 3": LESSON_3, "usual recipe": "peers/usual.py"}
        runs = {name: self.series(script, "cnn", 3, *flags) for name, script in scripts.items()}
        return Comparison("Time to 90%", runs, most_rounds=1)

    def tenfold(self) -> Comparison:
        runs = {}
        for share in (1, 10):
            runs[f"images x{share}"] = self.series(LESSON_3, "mlp", 1, share=share)
            runs[f"text x{share}"] = self.text("main.py", 2, share, "--epochs", 1, "--vocab_size", 2000)
            runs[f"table x{share}"] = self.table("main.py", share, 1)
        return Comparison("Ten times the data", runs, most_rounds=1)


COMPARISONS: dict[str, Callable[[Plan], Comparison]] = {
    "mlp": Plan.mlp,
    "cnn": Plan.cnn,
    "lesson4_mlp": lambda plan: plan.lesson4("mlp", 1),
    "lesson4_cnn": lambda plan: plan.lesson4("cnn", 0.25),
    "ddp_rpc": Plan.ddp_rpc,
    "batch_update_mlp": lambda plan: plan.batch_update("mlp", 0.5),
    "batch_update_cnn": lambda plan: plan.batch_update("cnn", 0.15),
    "slow_trainer": Plan.slow_trainer,
    "rnn_rpc": Plan.rnn_rpc,
    "sparse_hook": Plan.sparse_hook,
    "two_ranks_mlp": lambda plan: plan.two_ranks("mlp", 1),
    "two_ranks_cnn": lambda plan: plan.two_ranks("cnn", 0.15),
    "snapshots": Plan.snapshots,
    "options": Plan.options,
    "to_90": Plan.to_90,
    "tenfold": Plan.tenfold,
}
# Between them, these launch every peer.
SHORT = ["mlp", "ddp_rpc", "batch_update_mlp", "slow_trainer", "rnn_rpc", "sparse_hook"]
ONE_DEVICE = ["mlp", "cnn", "lesson4_mlp", "lesson4_cnn", "snapshots", "options", "to_90"]
