"""Refuse a way of starting a script that would not give one job."""

import os
import re

from .errors import UsageError

TORCHRUN = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
# How each launcher counts its copies. Not SLURM_NTASKS, which a batch script has too.
COUNTS = {"OMPI_COMM_WORLD_SIZE": "mpirun", "SLURM_STEP_NUM_TASKS": "srun", "PMI_SIZE": "mpirun"}


def refuse_unrelated_jobs(fix: str) -> None:
    """mpirun and srun start a command several times, and nothing here joins those copies."""
    for variable, launcher in COUNTS.items():
        # Under `srun --pty`, only one of the tasks is a shell.
        if int(os.environ.get(variable, 1)) > 1 and "SLURM_PTY_PORT" not in os.environ:
            raise UsageError(
                f"{launcher} started {os.environ[variable]} copies of this command, and each "
                f"would be a whole job. {fix} If separate jobs are what you want, put `env -u "
                f"{variable}` before the command."
            )


def require_joined_copies() -> None:
    """For a script that torchrun starts."""
    # Without an id of the user's, a launcher of one node is not waiting for others.
    unnamed = re.fullmatch(r"none|[\da-f-]{36}", os.environ.get("TORCHELASTIC_RUN_ID", ""))
    if "LOCAL_WORLD_SIZE" not in os.environ or (
        unnamed and os.environ.get("GROUP_WORLD_SIZE") == "1"
    ):
        refuse_unrelated_jobs(
            "On one machine, leave that out, and use `torchrun --standalone --nproc-per-node N`. "
            "On several, have it start one `torchrun --nnodes NODES --nproc-per-node N "
            "--rdzv-backend c10d --rdzv-endpoint HOST:29400 --rdzv-id JOB` on each."
        )


def torchrun_layout() -> tuple[int, int]:
    """This process's local rank, and the number of processes on its node."""
    require_joined_copies()
    if not set(TORCHRUN) <= set(os.environ):
        raise UsageError(
            "this script needs torchrun to start its processes. "
            "Put `torchrun --standalone --nproc-per-node 2` in place of `python`."
        )
    return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


def refuse_copies(fix: str) -> None:
    """For scripts that no launcher must start more than once."""
    refuse_unrelated_jobs(fix)
    if (copies := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        raise UsageError(
            f"torchrun started {copies} copies of this script, each a whole job. {fix}"
        )
