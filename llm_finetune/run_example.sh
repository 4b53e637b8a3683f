#!/usr/bin/env bash
# Usage: bash run_example.sh [finetune.py | dpo.py | grpo.py] [PROCESSES] [ARGS...]
# Launches the script under torchrun, on this machine and a free port: a process for each GPU, or two on the CPU.
# Results go under the working directory.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=support/launch.sh
source "$here/support/launch.sh"

read_arguments finetune.py "$@"
# After Ctrl-C or SIGTERM, torchrun would allow the save only 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
launch "${processes:-$(default_processes)}"
