#!/usr/bin/env bash
# Usage: bash run_example.sh [SCRIPT] [PROCESSES] [ARGS...]
# Launches a lesson under torchrun, on this machine and a free port. Results go under the working directory.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=support/launch.sh
source "$here/support/launch.sh"

read_arguments multigpu_torchrun.py "$@"
if [[ $script != single_gpu.py ]]; then
  processes=${processes:-$(default_processes)}
fi

# The sample has 5,000 images. With 32 for each of many processes, an epoch would be too few steps to learn in.
if [[ $script == multi* && ! " $* " =~ \ --(data|(global.)?batch.size)[\ =] ]] && ((processes > 4)) &&
  grep -qE 'load_images|images.load_data' "$here/task.py"; then
  arguments+=(--batch_size "$((processes < 128 ? 128 / processes : 1))")
  echo "The sample is small, so each of the $processes processes takes ${arguments[*]: -1} images a step."
fi

# The other scripts keep a job of one machine on loopback themselves.
if [[ $script == minimal.py && $OSTYPE == linux* ]]; then
  export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo} NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}
fi

case $script in
  # Lesson 1 is one process, and lesson 2 starts its own: torchrun must not multiply either.
  single_gpu.py) launch 1 ;;
  multigpu.py) launch 1 --world_size "$processes" ;;
  *) launch "$processes" ;;
esac
