"""The trials: how often the script is launched, and how each launch differs."""

import functools
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import keeper, saves
from .arguments import filled_in
from .records import Trial
from .restarts import Restart
from .scratch import Scratch
from .settings import COMPARED_STEPS, DEFAULT_SECONDS, DEFAULT_STEPS, Settings
from .trial import run_trial


@dataclass
class Trials:
    """A trial is None if it could tell nothing new, or if the first one did not get far enough."""

    as_written: Trial
    two_nodes: Trial | None = None
    without_noise: Trial | None = None
    one_process: Trial | None = None
    killed_in_save: Restart | None = None
    killed_in_step: Restart | None = None


@dataclass
class Launcher:
    scratch: Scratch
    args: Namespace
    say: Callable[[str], None]
    starts_own_processes: bool = field(default=False, init=False)

    def launch(
        self,
        title: str,
        last_step: int,
        processes: int,
        resumed: bool = False,
        has_seen_enough: Callable[[Trial], bool] = lambda trial: False,
        **options: Any,
    ) -> Trial:
        if not resumed:
            self.scratch.reset()
        settings = Settings(
            scratch=str(self.scratch.root),
            script=str(self.args.script.resolve()),
            devices=options.pop("devices", processes),
            last_step=last_step,
            starts_own_processes=self.starts_own_processes,
            **options,
        )
        # In a mirror too, what the script writes beside itself should land there.
        script = self.scratch.in_trial(self.args.script.resolve())
        if not script.exists():
            script = self.args.script.resolve()
        words = filled_in(self.args.arguments, self.scratch.out, processes, resumed)

        began = time.monotonic()
        command = [str(script), *words]
        timeout = self.args.timeout
        trial = keeper.run(
            functools.partial(
                run_trial, self.scratch, settings, command, processes, timeout, has_seen_enough
            )
        )
        seconds = time.monotonic() - began
        self.say(f"  {title:32}{trial.length:5} steps {seconds:5.1f} s  {trial.outcome}")
        return trial


def time_limit() -> Callable[[Trial], bool]:
    """True once the trial has trained for DEFAULT_SECONDS, and has the steps that checks need."""
    began = time.monotonic()

    def is_over(trial: Trial) -> bool:
        nonlocal began
        if trial.length == 0:
            began = time.monotonic()
        return time.monotonic() - began > DEFAULT_SECONDS and trial.length >= max(COMPARED_STEPS)

    return is_over


def run_as_written(launcher: Launcher) -> Trial:
    """As under torchrun, or with plain python if the script starts its own processes."""

    def launch(title: str) -> Trial:
        steps = launcher.args.steps
        processes = launcher.args.processes
        if steps:
            return launcher.launch(title, steps, processes)
        return launcher.launch(title, DEFAULT_STEPS, processes, has_seen_enough=time_limit())

    trial = launch("as written")
    # Some scripts that start their own refuse to run under torchrun.
    may_have_refused = trial.outcome == "crashed" and not trial.all("group") and not trial.length
    if trial.outcome == "starts own processes" or may_have_refused:
        launcher.starts_own_processes = True
        plain = launch("as written, without torchrun")
        if not may_have_refused or any(group.size > 1 for group in plain.all("group")):
            return plain
    return trial


def run_trials(launcher: Launcher) -> Trials:
    processes = launcher.args.processes
    first = run_as_written(launcher)
    trials = Trials(first)
    if first.outcome not in ("finished", "stopped") or first.length == 0:
        return trials

    if first.all("device") and first.processes > 1 and not launcher.starts_own_processes:
        trials.two_nodes = launcher.launch("on two nodes", 1, 2, devices=1)
        if trials.two_nodes.length == 0:  # Some scripts insist on several GPUs.
            trials.two_nodes = launcher.launch(
                "on two whole nodes", 1, 2 * processes, devices=processes
            )
    if first.processes > 1 and not first.all("model parallel"):
        # `samples` needs all steps again only if augmentation hid which samples they had.
        length = first.length if first.all("augmentation") else max(COMPARED_STEPS)
        trials.without_noise = launcher.launch(
            "without dropout or augmentation",
            length,
            processes,
            without_noise=True,
            gradients="write",
        )
        alone = functools.partial(
            launcher.launch,
            last_step=max(COMPARED_STEPS),
            processes=1,
            without_noise=True,
            gradients="compare",
        )
        trials.one_process = alone("the same in one process")
        if trials.one_process.length == 0:
            trials.one_process = alone("again, with GPUs to spare", devices=processes)
    run_kills(launcher, trials)
    return trials


def run_kills(launcher: Launcher, trials: Trials) -> None:
    """Kill the job in its second save. If it does not carry on, also just before that save."""
    first = trials.as_written
    processes = launcher.args.processes
    saved = saves.save_steps(first)
    if not saved or saved[0] >= first.length:
        return

    def restart(title: str, last_step: int, **options: Any) -> Restart:
        killed = launcher.launch(title, last_step, processes, **options)
        # One more than can remain, which shows a job that goes on for too long.
        most = first.length - saved[0] + 1
        rerun = launcher.launch("the same command again", most, processes, resumed=True)
        return Restart(first, killed, rerun)

    if len(saved) == 1:
        trials.killed_in_step = restart(f"killed in step {saved[0] + 1}", saved[0] + 1)
        return
    writes = [w for w in saves.checkpoint_writes(first) if w.kind == "write" and w.step == saved[1]]
    if writes:
        # The last file, to catch a mix of two saves. At the job's end that would leave no training.
        writes.sort(key=lambda write: (-write.rank, write.checkpoint))
        write = writes[-1]
        if saved[1] >= first.length:
            write = next(other for other in writes if other.rank == write.rank)
        trials.killed_in_save = restart(
            f"killed in the save of step {saved[1]}",
            saved[1] + 1,
            kill_in_write=[write.rank, write.checkpoint],
        )
        if not any(trials.killed_in_save.differences()):
            return
    trials.killed_in_step = restart(f"killed in step {saved[1]}", saved[1])
