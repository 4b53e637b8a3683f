"""What is measured beside what. Only runs of the same comparison are compared."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import finetuning
from checking import checks_and_launches
from inputs import Inputs
from job import EPOCHS, Run
from rounds import Findings, in_turns, one_by_one
from slow_link import over_a_slow_link, tokens_over_a_slow_link
from streaming import SAMPLES_A_SHARD, SHARDS, write_shards
from tokenising import tokenising

BATCH = 64
LESSON_3 = "multigpu_torchrun.py"
LESSON_4 = "multinode.py"
LESSON_5 = "multinode_tuned.py"
PATIENT = ["--timeout", 3600]  # A job's wait for its peers goes on while it is paused.
# A token meets two experts, each of half the width of the Llama's feed-forward network.
MIXTRAL = dict(
    model_type="mixtral", num_local_experts=8, num_experts_per_tok=2, intermediate_size=352
)


@dataclass
class Comparison:
    """The first run is ours.

    With `ratios`, its speed is reported as a multiple of each other run's.
    """

    title: str
    runs: dict[str, Run]
    ratios: bool = False
    most_rounds: int | None = None
    measure: Callable[[dict[str, Run], int], Findings] = in_turns


@dataclass
class Plan:
    """A `share` is how much of Fashion-MNIST, or of a folder's sample, makes an epoch."""

    inputs: Inputs
    device: str
    ranks: int
    gsm8k: Path | None = None

    def images(self, model: str, share: float, all_tests: bool = False) -> list[Any]:
        data = self.inputs.images(share, all_tests)
        return [
            "--data",
            data,
            "--model",
            model,
            "--batch_size",
            BATCH,
            "--device",
            self.device,
            *PATIENT,
        ]

    def series(
        self, script: str, model: str, share: float, *more: Any, epochs: Any = EPOCHS
    ) -> Run:
        arguments = [epochs, *self.images(model, share), *more]
        return Run("ddp_tutorial_series", script, self.ranks, arguments, BATCH * self.ranks)

    def server(
        self, script: str, model: str, share: float, trainers: int, averaged: int, *more: Any
    ) -> Run:
        arguments = ["--epochs", EPOCHS, *self.images(model, share), *more]
        return Run("parameter_server", script, trainers + 1, arguments, BATCH * averaged)

    def table(self, script: str, share: float, epochs: Any = EPOCHS) -> Run:
        arguments = [
            "--data",
            self.inputs.table(share),
            "--epochs",
            epochs,
            "--device",
            self.device,
        ]
        return Run(
            "ddp_rpc", script, 2 if script == "all_to_all.py" else 3, arguments + PATIENT, 2 * 32
        )

    def text(
        self, script: str, processes: int, share: float, *more: Any, epochs: Any = EPOCHS
    ) -> Run:
        arguments = [
            "--data",
            self.inputs.text(share),
            "--epochs",
            epochs,
            "--device",
            self.device,
            *more,
        ]
        return Run("rnn_rpc", script, processes, arguments + PATIENT, 16 * 20)

    def frameworks(self, model: str) -> Comparison:
        runs = {
            "lesson 3": self.series(LESSON_3, model, 1),
            "usual recipe": self.series("peers/usual.py", model, 1),
            "Accelerate": self.series("peers/with_accelerate.py", model, 1),
            "Lightning": self.series("peers/with_lightning.py", model, 1),
            "tuned Lightning": self.series("peers/with_lightning.py", model, 1, "--tuned"),
            "limit": self.series("peers/limit.py", model, 1),
        }
        return Comparison(f"Lesson 3, `{model}`", runs, ratios=True, most_rounds=3)

    def own_dataset(self, kind: str, share: float, *more: Any) -> Comparison:
        by_hand: tuple[Any, ...] = ("peers/usual.py", "mlp", share, "--tuned", *more)
        runs = {
            "lesson 3": self.series("peers/own_dataset.py", "mlp", share, "--workers", 0, *more),
            "hand-written loop": self.series(*by_hand),
            "the same with our CPU settings": self.series(*by_hand, "--cpu_settings"),
        }
        return Comparison(f"Lesson 3, `mlp`, {kind}", runs, ratios=True)

    def lesson4(self, model: str, share: float) -> Comparison:
        runs = {
            "lesson 4": self.series(LESSON_4, model, share),
            "lesson 3": self.series(LESSON_3, model, share),
        }
        return Comparison(f"Lesson 4, `{model}`", runs, ratios=True)

    def ddp_rpc(self) -> Comparison:
        runs = {
            "sparse": self.table("main.py", 0.5),
            "dense gradients": self.table("peers/dense_table.py", 0.5),
        }
        return Comparison("`ddp_rpc`", runs, ratios=True)

    def all_to_all(self, share: int) -> Comparison:
        runs = {script: self.table(script, share) for script in ("all_to_all.py", "main.py")}
        return Comparison(f"`all_to_all.py`, epochs of {60 * share} steps", runs, ratios=True)

    def slow_link(self) -> Comparison:
        runs: dict[str, Run] = {}
        for model in ("cnn", "mlp"):
            flags = [
                "--data",
                self.inputs.images(all_tests=True),
                "--model",
                model,
                "--schedule",
                "onecycle",
            ]
            ours = Run("parameter_server", "local_sgd.py", 1, ["--epochs", 2, *flags], 64)
            runs |= {
                f"{model} local SGD": ours,
                f"{model} DDP": Run("ddp_tutorial_series", LESSON_3, 1, [2, *flags], 64),
            }
        return Comparison("A slow link", runs, most_rounds=1, measure=over_a_slow_link)

    def batch_update(self, model: str, share: float) -> Comparison:
        runs = {
            "batch update": self.server(
                "batch_update_server.py", model, share, trainers=2, averaged=2
            ),
            "hosted model": self.server(
                "peers/hosted_per_sample.py", model, share, trainers=2, averaged=1
            ),
            "DDP": self.series(LESSON_3, model, share),
        }
        return Comparison(f"`batch_update_server.py`, `{model}`", runs, ratios=True)

    def slow_trainer(self) -> Comparison:
        runs = {
            mode: self.server("peers/slow_trainer.py", "mlp", 0.2, 3, averaged, "--mode", mode)
            for mode, averaged in (("async", 1), ("sync", 3))
        }
        return Comparison("Async, with a slow trainer", runs, ratios=True)

    def rnn_rpc(self) -> Comparison:
        # The sample twice over has no word that occurs only once, so all its words are in the
        # vocabulary.
        runs = {
            "split": self.text("main.py", 2, 2),
            "one process": self.text("peers/rnn_alone.py", 1, 2),
        }
        return Comparison("`rnn_rpc`", runs, ratios=True, most_rounds=3)

    def sparse_hook(self) -> Comparison:
        rows = round(1e6 * self.inputs.scale)
        steps = round(50 * self.inputs.scale)
        arguments = ["--table_rows", rows, "--steps", steps, "--device", self.device]
        runs = {"hook": Run("parameter_server", "sparse_rpc_benchmark.py", 3, arguments)}
        return Comparison(
            "Sparse-gradient hook", runs, ratios=True, most_rounds=3, measure=one_by_one
        )

    def two_ranks(self, model: str, share: float) -> Comparison:
        runs = {
            name: Plan(self.inputs, self.device, ranks).series(LESSON_3, model, share)
            for name, ranks in (("2 ranks", 2), ("1 rank", 1))
        }
        return Comparison(f"2 ranks, `{model}`", runs, ratios=True)

    def snapshots(self) -> Comparison:
        runs = {
            "each epoch": self.series(LESSON_4, "cnn", 0.1),
            "each step": self.series(LESSON_4, "cnn", 0.1, "--save_every_steps", 1),
        }
        return Comparison("Snapshots", runs)

    def options(self) -> Comparison:
        options = ["--accumulate 4", "--compile", "--compress bf16", "--compress fp16", "--clip 1"]
        runs = {"no option": self.series(LESSON_5, "cnn", 0.1)}
        for option in [*options, "--precision bf16", "--precision fp16"]:
            runs[option] = self.series(LESSON_5, "cnn", 0.1, *option.split())
        runs["--accumulate 4"].samples_a_step *= 4
        return Comparison("Lesson 5", runs, most_rounds=3)

    def to_90(self) -> Comparison:
        arguments = [3, *self.images("cnn", 1, all_tests=True)]
        arguments += ["--schedule", "onecycle", "--lr", 0.004]
        scripts = {"lesson 3": LESSON_3, "usual recipe": "peers/usual.py"}
        runs = {
            name: Run("ddp_tutorial_series", script, self.ranks, arguments, BATCH * self.ranks)
            for name, script in scripts.items()
        }
        return Comparison("Time to 90%", runs, most_rounds=1, measure=one_by_one)

    def tenfold(self) -> Comparison:
        runs: dict[str, Run] = {}
        for kind, run in {
            "images": lambda share: self.series(LESSON_3, "mlp", share, epochs=1),
            "text": lambda share: self.text("main.py", 2, share, "--vocab_size", 2000, epochs=1),
            "table": lambda share: self.table("main.py", share, epochs=1),
        }.items():
            runs |= {f"{kind} x1": run(1), f"{kind} x10": run(10)}
        return Comparison("Ten times the data", runs, most_rounds=1, measure=one_by_one)

    def memory(self) -> Comparison:
        runs = {}
        for name, epochs in (("save", 1), ("load", 2)):
            arguments = [epochs, *self.images("mlp", 0)]
            out = self.inputs.directory / "large"
            runs[name] = Run(
                "ddp_tutorial_series", "peers/large_snapshot.py", 1, arguments, out=out
            )
        runs["table"] = self.table("peers/reading_table.py", 600, epochs=1)
        return Comparison("Memory", runs, most_rounds=1, measure=one_by_one)

    def streaming(self, script: str, data: Path, samples_a_shard: int, steps: Any) -> Run:
        an_epoch = SHARDS * samples_a_shard // 96
        test = write_shards(self.inputs, f"test-{data.name}-{Path(script).stem}", 1, 100)
        words = ["--data", data, "--test_data", test, "--steps", steps or an_epoch]
        words += ["--eval_every", an_epoch, "--device", self.device, *PATIENT]
        return Run("ddp_tutorial_series/recipes", script, 2, words, 96, an_epoch)

    def stream(self) -> Comparison:
        samples = round(SAMPLES_A_SHARD * self.inputs.scale)
        data = write_shards(self.inputs, "shards", SHARDS, samples)
        scripts = {"stream.py": "stream.py", "plain IterableDataset": "peers/plain_stream.py"}
        runs = {name: self.streaming(each, data, samples, EPOCHS) for name, each in scripts.items()}
        return Comparison("`stream.py`", runs, ratios=True)

    def stream_reading(self) -> Comparison:
        runs = {}
        for times in (1, 10):
            samples = times * SAMPLES_A_SHARD
            data = write_shards(self.inputs, f"shards-{times}", SHARDS, samples)
            name = f"{SHARDS} x {samples:,}"
            runs[name] = self.streaming("peers/watched_stream.py", data, samples, None)
        return Comparison("Reading shards", runs, most_rounds=1, measure=one_by_one)

    def language_model(
        self, script: str, model: Path, *more: Any, sequences: int = 8, tokens: int = 2048
    ) -> Run:
        """Two ranks, with that many sequences and tokens in a step."""
        steps = max(1, round(5 * self.inputs.scale))
        tokens = tokens if self.inputs.scale == 1 else tokens // 8
        words = ["--model", model, "--from_scratch", "--lr", 0.001, "--device", self.device]
        words += ["--test_data", self.inputs.text(0.002 / self.inputs.scale)]
        words += ["--steps", EPOCHS, "--eval_every", steps]
        words += ["--save_every_steps", 1000, "--log_every", 1]
        words += ["--global_batch_size", sequences, "--seq_len", tokens // sequences]
        return Run("llm_tutorial_series", script, 2, [*words, *PATIENT, *more], tokens, steps)

    def llama(self) -> Comparison:
        peer = "peers/llama_loops.py"
        scripts = {
            "fsdp.py": ["fsdp.py"],
            "bare FSDP2 loop": [peer, "--loop", "bare", "--cpu_settings"],
            "transformers": [peer, "--loop", "transformers"],
            "transformers with our CPU settings": [
                peer,
                "--loop",
                "transformers",
                "--cpu_settings",
            ],
            "DDP": [peer, "--loop", "ddp", "--cpu_settings"],
            "tensor_parallel.py": ["tensor_parallel.py"],
            "pipeline.py": ["pipeline.py"],
        }
        runs = {
            name: self.language_model(script, self.inputs.llama(), *more)
            for name, (script, *more) in scripts.items()
        }
        return Comparison("Llama, `fsdp.py`", runs, ratios=True)

    def context(self) -> Comparison:
        runs = {
            script: self.language_model(script, self.inputs.llama(), sequences=2)
            for script in ("context_parallel.py", "fsdp.py")
        }
        return Comparison("Llama, `context_parallel.py`", runs, ratios=True)

    def experts(self) -> Comparison:
        model = self.inputs.llama("mixtral", **MIXTRAL)
        peer = "peers/mixtral_loop.py"
        runs = {
            "expert_parallel.py": self.language_model("expert_parallel.py", model),
            "--ep 1, which is fsdp.py's layout": self.language_model(
                "expert_parallel.py", model, "--ep", 1
            ),
            "fsdp.py on a Llama of equal work": self.language_model("fsdp.py", self.inputs.llama()),
            "transformers": self.language_model(peer, model),
            "transformers with our CPU settings": self.language_model(
                peer, model, "--cpu_settings"
            ),
        }
        return Comparison("Mixtral, `expert_parallel.py`", runs, ratios=True)

    def split_memory(self) -> Comparison:
        def two_steps(script: str, ranks: int, *more: Any) -> Run:
            words = ["--from_scratch", "--steps", 2, *more]
            words += ["--test_data", self.inputs.text(0.002)]
            return Run("llm_tutorial_series", script, ranks, words)

        llama = self.inputs.llama("long", num_key_value_heads=4, max_position_embeddings=8192)
        mixtral = self.inputs.llama("mixtral", **MIXTRAL)
        runs = {}
        for name, length in (("short", 64), ("long", 8192)):
            words = ["--model", llama, "--global_batch_size", 1, "--seq_len", length]
            runs[f"{name}, one process"] = two_steps("single_gpu.py", 1, *words)
            runs[f"{name}, four ranks"] = two_steps("context_parallel.py", 4, *words, "--cp", 4)
        for name, ranks in (("one process", 1), ("four ranks", 4)):
            words = ["--model", mixtral, "--global_batch_size", 4, "--ep", ranks]
            runs[f"experts, {name}"] = two_steps("peers/watched_experts.py", ranks, *words)
        return Comparison("Memory of lessons 5 and 6", runs, most_rounds=1, measure=one_by_one)

    def replicas(self) -> Comparison:
        words = ["--model", self.inputs.llama(), "--from_scratch", "--data", self.inputs.text()]
        words += ["--test_data", self.inputs.text(0.002), "--steps", 4, "--eval_every", 2]
        words += ["--global_batch_size", 8, "--seq_len", 256, "--replicas", 2, "--accumulate", 4]
        runs = {"fsdp.py": Run("llm_tutorial_series", "fsdp.py", 1, words)}
        return Comparison("Replicas on a slow link", runs, measure=tokens_over_a_slow_link)

    def tokenising(self) -> Comparison:
        return Comparison(
            "Tokenising",
            {},
            most_rounds=3,
            measure=lambda _, rounds: tokenising(self.inputs, rounds),
        )

    def save_pause(self) -> Comparison:
        words = ["--model", "100m", "--steps", 24, "--eval_every", 24, "--save_every_steps", 4]
        words += [
            "--global_batch_size",
            2,
            "--test_data",
            self.inputs.text(0.002),
            "--device",
            self.device,
        ]
        runs = {"100m": Run("llm_tutorial_series", "peers/save_pause.py", 2, words)}
        return Comparison("Pause for a save", runs, most_rounds=1, measure=one_by_one)

    def checker(self) -> Comparison:
        small = ["--data", self.inputs.images(0.01), "--batch_size", "{share:64}"]
        runs = {
            "sample/train.py": Run("script_checker", "sample/train.py", 2, ["{share:24}"]),
            "one_file.py": Run("ddp_tutorial_series", "one_file.py", 2, []),
            "multigpu.py": Run("ddp_tutorial_series", "multigpu.py", 1, small),
        }
        return Comparison("The checker", runs, most_rounds=3, measure=checks_and_launches)

    def finetune(self, title: str, measure: Callable[..., Findings], rounds: int) -> Comparison:
        assert self.gsm8k is not None
        lines = finetuning.read_lines(self.gsm8k)
        return Comparison(
            title,
            {},
            ratios=measure is not finetuning.memory,
            most_rounds=rounds,
            measure=lambda _, rounds: measure(lines, self.inputs.directory, rounds),
        )


COMPARISONS: dict[str, Callable[[Plan], Comparison]] = {
    "mlp": lambda plan: plan.frameworks("mlp"),
    "cnn": lambda plan: plan.frameworks("cnn"),
    "light_dataset": lambda plan: plan.own_dataset("a light Dataset", 1, "--light"),
    "usual_dataset": lambda plan: plan.own_dataset("torchvision's Dataset", 0.3),
    "lesson4_mlp": lambda plan: plan.lesson4("mlp", 1),
    "lesson4_cnn": lambda plan: plan.lesson4("cnn", 0.2),
    "ddp_rpc": Plan.ddp_rpc,
    "all_to_all": lambda plan: plan.all_to_all(1),
    "all_to_all_long": lambda plan: plan.all_to_all(10),
    "slow_link": Plan.slow_link,
    "batch_update_mlp": lambda plan: plan.batch_update("mlp", 0.5),
    "batch_update_cnn": lambda plan: plan.batch_update("cnn", 0.1),
    "slow_trainer": Plan.slow_trainer,
    "rnn_rpc": Plan.rnn_rpc,
    "sparse_hook": Plan.sparse_hook,
    "two_ranks_mlp": lambda plan: plan.two_ranks("mlp", 1),
    "two_ranks_cnn": lambda plan: plan.two_ranks("cnn", 0.1),
    "snapshots": Plan.snapshots,
    "options": Plan.options,
    "to_90": Plan.to_90,
    "tenfold": Plan.tenfold,
    "memory": Plan.memory,
    "stream": Plan.stream,
    "stream_reading": Plan.stream_reading,
    "llama": Plan.llama,
    "context": Plan.context,
    "experts": Plan.experts,
    "split_memory": Plan.split_memory,
    "replicas": Plan.replicas,
    "tokenising": Plan.tokenising,
    "save_pause": Plan.save_pause,
    "checker": Plan.checker,
    "finetune": lambda plan: plan.finetune("SmolLM2, `finetune.py`", finetuning.speed, 2),
    "dpo": lambda plan: plan.finetune("SmolLM2, `dpo.py`", finetuning.dpo, 2),
    "grpo": lambda plan: plan.finetune("SmolLM2, `grpo.py`", finetuning.grpo, 2),
    "scoring": lambda plan: plan.finetune("SmolLM2, `--score`", finetuning.scoring, 2),
    "finetune_memory": lambda plan: plan.finetune("Fine-tuning's memory", finetuning.memory, 1),
}
NEED_GSM8K = ["finetune", "dpo", "grpo", "scoring", "finetune_memory"]
# Between them, these launch every peer that is timed.
SHORT = [
    "mlp",
    "light_dataset",
    "ddp_rpc",
    "batch_update_mlp",
    "slow_trainer",
    "rnn_rpc",
    "sparse_hook",
    "to_90",
    "stream",
    "llama",
    "experts",
]
ONE_DEVICE = ["mlp", "cnn", "lesson4_mlp", "lesson4_cnn", "snapshots", "options", "to_90"]
