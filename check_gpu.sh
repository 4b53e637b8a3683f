#!/usr/bin/env bash
# Usage: ./check_gpu.sh [--only NAME...]
# Proves a GPU machine with the Python that is active, or PYTHON, and writes a report. It downloads nothing.
set -euo pipefail
# shellcheck source=tools/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/tools/environment.sh"

find_python
for PYTHON in "$PYTHON" "$root/.venv/bin/python" ""; do
  [[ -n $PYTHON ]] || fail "this Python lacks what requirements.txt lists. Install that, or name another in PYTHON."
  "$PYTHON" "$root/tools/has_requirements.py" "$root/requirements.txt" 2>/dev/null && break
done
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -m tools.gpu_check.main "$@"
