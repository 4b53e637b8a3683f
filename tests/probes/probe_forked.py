"""Make a torchrun that a shell script starts import torch once, and fork its workers."""

import atexit
import gc
import importlib
import os
import re
import signal
import sys
from pathlib import Path


def forget_handlers():
    """A forked worker would otherwise keep the signal handlers of torchrun."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def reseed():
    """Forks share the state of torch's and NumPy's generators, which would hide a missing seed.

    The seed of `hash` cannot be changed. For that, each folder has an equality test in new
    interpreters.
    """
    import numpy
    import torch

    torch.default_generator.seed()
    numpy.random.seed()


def released_together(start_processes):
    """Hold the workers until the last is forked.

    torchrun's store looks up the name of each worker that connects. A worker forked during a lookup
    inherits glibc's resolver lock, held by a thread that it does not have, and hangs in its own
    first lookup.
    """

    def start(fn, **options):
        gate, holder = os.pipe()

        def worker(*arguments):
            os.close(holder)
            os.read(gate, 1)  # Returns when no process has `holder` open.
            os.close(gate)
            reseed()
            return fn(*arguments)

        try:
            return start_processes(worker, **options)
        finally:
            os.close(gate)
            os.close(holder)

    return start


def fork_workers():
    import torch.multiprocessing as mp

    mp.start_processes = released_together(mp.start_processes)
    # As --run-path --start-method fork.
    os.environ.update(PET_RUN_PATH="1", PET_START_METHOD="fork")
    os.register_at_fork(after_in_child=forget_handlers)


def install():
    # `python -m`, or the `python -c` of run_example.sh.
    if re.search(r"torch\.distributed(\.run$| import TCPStore)", "".join(sys.orig_argv[2:3])):
        script = Path(next(word for word in sys.orig_argv if word.endswith(".py")))
        sys.path.insert(0, str(script.resolve().parent))
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        gc.disable()
        importlib.import_module("torchvision")
        gc.freeze()  # Collecting among torch's objects would make each fork copy their pages.
        atexit.register(gc.unfreeze)  # Or extension modules report them as leaked.
        gc.enable()
        fork_workers()
