"""Run a Python command line in a fork of a process that has already imported torch.

Importing takes most of a short job's time. A warm job still runs the real script under the real
torchrun, which forks its workers (--run-path --start-method fork) in place of starting
interpreters.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

# Ask NVML, because a fork of a process that has asked CUDA for its devices crashes in init_rpc.
WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
PRELOAD = [
    "torch._dynamo",
    "torchvision",
    "torch.distributed.run",
    "torch.distributed.optim",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    __name__,
]
PRELOAD += [
    f"torch.distributed.{name}"
    for name in ("checkpoint.state_dict", "pipelining", "tensor.parallel")
]


def start(arguments, environment, cwd, stdout, stderr):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    with mock.patch.dict(os.environ, WITHOUT_GPUS, OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    process = context.Process(target=run, args=(arguments, environment, cwd, stdout, stderr))
    process.start()
    return process


def run(arguments, environment, cwd, stdout, stderr):
    gc.freeze()  # Collecting among torch's objects would make each fork copy their pages.
    sys.dont_write_bytecode = False
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    multiprocessing.set_start_method(None, force=True)

    # As in a new interpreter, the script's own folder is the only example folder to import from.
    script = Path(next(word for word in arguments if word.endswith(".py")))
    probes = Path(__file__).parents[1] / "probes"
    others = [path for path in sys.path if not Path(path, "support").is_dir()]
    sys.path[:] = [str(script.parent), str(probes), *others]
    runpy.run_path(str(probes / "sitecustomize.py"))

    from probe_forked import fork_workers, reseed

    reseed()
    if arguments[0] == "-m":
        from torch.distributed.run import main

        fork_workers()
        main(arguments[2:])
    else:
        sys.argv = arguments
        runpy.run_path(str(script), run_name="__main__")
