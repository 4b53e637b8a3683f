"""After a kill, the same command carries on as an unbroken run does."""

from .. import saves
from ..plan import Trials
from .verdict import Verdict, did_not_see, fault, not_checked, ok

FIXES = {
    "crash": "Mend the code that loads a save",
    "start": "Load the newest save at the start. If a flag does that, write it as {resumed:FLAG}",
    "position": "Save the step or epoch that comes next, and go on from that place in the data. If "
    "batches are drawn at random, save the random state too",
    "samples": "Seed the order and the augmentation from the epoch, or save the random state",
    "rate": "Save and load the scheduler, or compute lr from the saved step",
    "optimizer state": "Save and load optimizer.state_dict(), and load it on every rank",
    "random state": "Seed from the step and the rank, or save each rank's CPU and GPU generators",
    "weights": "Save every weight in full precision, and load it on every rank",
    "gradient": "Save whatever else the loss depends on, such as a counter or a running average",
}
# Without a seed, not even two unbroken runs agree in these.
LEFT_TO_CHANCE = ("samples", "random state", "gradient")


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    restart = trials.killed_in_step or trials.killed_in_save
    if not saves.save_steps(trial):
        return not_checked(did_not_see(trial, "a save"))
    if restart is None:
        return not_checked(did_not_see(trial, "a step after a save"))
    if not restart.is_repeatable():
        return not_checked("two runs differ even without a kill. Seed every random generator")

    left_to_chance = None
    for difference in restart.differences():
        if (
            difference.kind == "start"
            and not saves.saves_optimizer(trial)
            and not restart.rerun.all("read")
        ):
            return not_checked(
                "the script saves only weights, and does not load them, so a kill loses the job. "
                "If a flag makes it resume, write that as {resumed:FLAG}"
            )
        if difference.kind in LEFT_TO_CHANCE and not trial.all("step")[-1].seeded:
            left_to_chance = left_to_chance or difference
            continue
        where = restart.rerun.where("read") or saves.checkpoint_writes(trial)[0].where
        if difference.kind == "rate":
            where = trial.where("scheduler") or where
        return fault(f"{difference.kind}: {difference.evidence}", FIXES[difference.kind], where)

    if left_to_chance:
        return not_checked(
            f"the weights, the optimizer and the rate carry on, but {left_to_chance.evidence}. The "
            "script sets no seed, so any two runs would differ. Call torch.manual_seed"
        )
    restored = restart.restored_step()
    expected = trial.all("step", 0)[restored].schedules
    actual = restart.rerun.all("step", 0)[0].schedules
    if expected != actual:
        return not_checked(
            f"the steps that were watched agree, but the scheduler's last_epoch is {actual} after "
            f"the kill, and {expected} in the unbroken run. Save and load it, or later learning "
            "rates may differ",
            trial.where("scheduler"),
        )
    compared = min(restart.rerun.length, trial.length - restored)
    return ok(f"resumed from step {restored}, it takes the unbroken run's next {compared} steps")
