#!/usr/bin/env bash
# Usage: benchmarks/run.sh [--short] [--only NAME...] [--publish]. --help lists the rest.
set -euo pipefail
# shellcheck source=../tools/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/../tools/environment.sh"
use_requirements "$root/benchmarks/requirements.txt"
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" "$root/benchmarks/run.py" "$@"
