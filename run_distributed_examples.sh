#!/usr/bin/env bash
# Usage: ./run_distributed_examples.sh [FOLDER,FOLDER] [--limit SECONDS] [--no-warnings]
# Runs every script of the named folders, or of all, under torchrun, and checks that each learned.
set -euo pipefail
# shellcheck source=tools/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/tools/environment.sh"

find_python
# A mistyped name should not cost an install first.
plan=$("$PYTHON" "$root/tools/run_examples.py" --list "$@")
if [[ $plan == usage:* ]]; then
  echo "$plan"
  exit
fi
needs=$root/requirements.txt
[[ $plan != *llm_tutorial_series* ]] || needs=$root/llm_tutorial_series/requirements.txt
use_requirements "$needs"
exec "$PYTHON" "$root/tools/run_examples.py" "$@"
