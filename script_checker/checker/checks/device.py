"""The device is chosen by the local rank, before the group is made, on a second node too."""

from ..plan import Trials
from ..records import Record, Trial
from .verdict import Verdict, fault, not_checked, ok

FIX = 'Call torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))'


def check(trials: Trials) -> Verdict:
    trial = trials.as_written
    if not trial.all("device"):
        return not_checked(
            "the script asked for no GPU. If a flag chooses the device, give it cuda"
        )
    if trial.processes == 1:
        return not_checked("there was one process. Give --processes 2")
    if use := wrong_device(trial):
        evidence = f"the process with local rank {use.rank} used GPU {use.index}"
        return fault(evidence, f"{FIX} first, and use only that device", use.where)

    second = trials.two_nodes
    if second and (use := wrong_device(second)):
        evidence = (
            f"on two nodes, rank {use.rank} asked for GPU {use.index}, though its local rank is "
            f"{use.rank % second.devices}"
        )
        return fault(evidence, "Choose the device by LOCAL_RANK, and not by RANK", use.where)

    for group in trial.all("group"):
        if group.before_device:
            evidence = (
                "the NCCL group is made before the device is set, so whatever uses it in between "
                "runs on GPU 0 in every process"
            )
            return fault(
                evidence, f"{FIX} before init_process_group, or pass device_id=", group.where
            )

    if second is None:
        return ok("each process uses the GPU of its local rank. Only one node was tried")
    if second.length == 0:
        return not_checked(f"all is well on one node, but two gave: {second.last_error()}")
    return ok("each process uses the GPU of its local rank, on two nodes too")


def wrong_device(trial: Trial) -> Record | None:
    uses = (use for use in trial.all("device") if use.rank is not None)
    return next((use for use in uses if use.index != use.rank % trial.devices), None)
