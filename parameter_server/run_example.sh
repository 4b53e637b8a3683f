#!/usr/bin/env bash
# Usage: bash run_example.sh [SCRIPT] [PROCESSES] [ARGS...]
# Launches a script under torchrun, on this machine and a free port. Results go under the working directory.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=support/launch.sh
source "$here/support/launch.sh"

read_arguments batch_update_server.py "$@"
if [[ $script == local_sgd.py && -z $processes ]]; then
  processes=$(default_processes)
  ((processes <= 2)) || processes=2 # The sample is small.
fi
launch "${processes:-3}"
