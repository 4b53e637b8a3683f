#!/usr/bin/env bash
# Usage: bash run_example.sh [SCRIPT] [PROCESSES] [ARGS...]
# Launches a script under torchrun, on this machine and a free port. Results go under the working directory.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=support/launch.sh
source "$here/support/launch.sh"

read_arguments main.py "$@"
[[ $script != all_to_all.py ]] || processes=${processes:-$(default_processes)}
launch "${processes:-3}"
