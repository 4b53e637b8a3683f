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
folders=$(cut -d / -f 1 <<<"$plan" | uniq)
# Twice, because a later folder can move PYTHON to .venv, which then needs the earlier ones' packages too.
for folder in $folders $folders; do
  use_requirements "$root/$folder/requirements.txt"
done
exec "$PYTHON" "$root/tools/run_examples.py" "$@"
