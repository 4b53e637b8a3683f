#!/usr/bin/env bash
# Usage: tools/folder_environment.sh FOLDER
# Makes .venv-FOLDER hold what a new user gets: that folder's requirements.txt at the newest versions, and
# nothing else. Prints the path of its Python.
set -euo pipefail
# shellcheck source=environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
[[ $# == 1 && -f $root/$1/run_example.sh ]] || fail "name one folder of tools/installed/folders.txt."
use_requirements "$root/tests/requirements.txt" >&2 # For uv.

environment=$root/.venv-${1%/}
"$PYTHON" -m uv venv --quiet --allow-existing --python "$PYTHON" "$environment"
"$PYTHON" -m uv pip install --quiet --upgrade --exact --python "$environment" --requirement "$root/$1/requirements.txt"
echo "$environment/bin/python"
