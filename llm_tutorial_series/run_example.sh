#!/usr/bin/env bash
# Usage: bash run_example.sh [SCRIPT] [PROCESSES] [ARGS...]
# Launches a lesson under torchrun, on this machine and a free port. Results go under the working directory.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=support/launch.sh
source "$here/support/launch.sh"

read_arguments fsdp.py "$@"
[[ $script != single_gpu.py ]] || launch 1
processes=${processes:-$(default_processes)}

# These come before your own arguments, which therefore win.
fitting=()
((processes <= 4)) || fitting+=(--global_batch_size $((4 * processes)))
[[ $script != tensor_parallel.py ]] || ((processes % 2 == 0)) || fitting+=(--tp 1)
[[ $script != pipeline.py ]] || ((processes % 2 == 0)) || fitting+=(--pp 1)
[[ $script != context_parallel.py ]] || ((processes % 2 == 0)) || fitting+=(--cp 1)
[[ $script != expert_parallel.py ]] || ((processes % 2 == 0)) || fitting+=(--ep 1)
((${#fitting[@]} == 0)) || echo "With $processes processes, the defaults are ${fitting[*]}."
launch "$processes" ${fitting[@]+"${fitting[@]}"}
