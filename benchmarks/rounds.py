"""Time several jobs so that a change in the machine's speed falls on all alike.

A shared machine's speed can drift by half within a minute. So the jobs of a comparison are all
alive at once, and take short turns while the others are paused. A round is one epoch of each.
"""

import contextlib
from typing import Any

from job import MOST_SECONDS, Job, Run

TURNS_AN_EPOCH = 20
SHORTEST_TURN = 0.1
Findings = dict[str, list[dict[str, Any]]]


def one_round(epoch_seconds: dict[Job, float]) -> dict[Job, float]:
    """Each job's turn is in proportion to its last epoch, so that all finish together."""
    spent = dict.fromkeys(epoch_seconds, 0.0)
    busy = list(epoch_seconds)
    turns = max(1.0, min(TURNS_AN_EPOCH, min(epoch_seconds.values()) / SHORTEST_TURN))
    while busy:
        for job in list(busy):
            seconds, ended = job.take_turn(max(SHORTEST_TURN, epoch_seconds[job] / turns))
            spent[job] += seconds
            job.require(spent[job] < MOST_SECONDS)
            if ended:
                busy.remove(job)
    return spent


def in_turns(runs: dict[str, Run], rounds: int) -> Findings:
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, run in runs.items():
            jobs[name] = stack.enter_context(Job(run, epochs=1 + rounds))
            jobs[name].warm_up()
        times = [{job: job.first_epoch_seconds for job in jobs.values()}]
        for _ in range(rounds):
            times.append(one_round(times[-1]))
        found: Findings = {}
        for name, job in jobs.items():
            whole_run = job.finish()
            speeds = [job.samples_an_epoch / spent[job] for spent in times[1:]]
            del whole_run["seconds"], whole_run["seconds_to_90"]  # They include the pauses.
            step = 1000 * job.run.samples_a_step
            found[name] = [
                whole_run | {"samples_per_s": speed, "step_ms": step / speed} for speed in speeds
            ]
        return found


def one_by_one(runs: dict[str, Run], rounds: int) -> Findings:
    """For what is measured from launch to exit."""
    found: Findings = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            with Job(run) as job:
                found[name].append(job.finish())
    return found
