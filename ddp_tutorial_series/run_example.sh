#!/usr/bin/env bash
# Usage: bash run_example.sh [SCRIPT] [PROCESSES] [ARGS...]
# Launches a lesson under torchrun, on this machine and a free port. Results go under the working directory.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=support/launch.sh
source "$here/support/launch.sh"

read_arguments multigpu_torchrun.py "$@"
case $script in
  # Lesson 1 is one process, and lesson 2 starts its own: torchrun must not multiply either.
  single_gpu.py) launch 1 ;;
  multigpu.py) launch 1 ${processes:+--world_size "$processes"} ;;
  *) launch "${processes:-$(default_processes)}" ;;
esac
