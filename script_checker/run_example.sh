#!/usr/bin/env bash
# Usage: bash run_example.sh [check.py] [PROCESSES] [ARGS...]
# Runs the checker with ARGS, or with none, on the sample script. PYTHON names the interpreter.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-$(command -v python3 || echo python)}

if [[ ${1-} == check.py ]]; then
  shift
fi
processes=2
if [[ ${1-} =~ ^[0-9]+$ ]]; then
  processes=$1
  shift
fi
if (($# == 0)); then
  set -- "$here/sample/train.py" "{share:24}"
fi
exec "$python" "$here/check.py" --processes "$processes" "$@"
