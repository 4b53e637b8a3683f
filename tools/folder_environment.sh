#!/usr/bin/env bash
# Usage: tools/folder_environment.sh FOLDER
# Makes an environment that holds what a new user gets: that folder's requirements.txt at the newest versions,
# and nothing else. Prints the path of its Python.
set -euo pipefail
# shellcheck source=environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
[[ $# == 1 && -f $root/$1/run_example.sh ]] || fail "name one folder of tools/installed/folders.txt."
use_requirements "$root/tests/requirements.txt" >&2 # For uv.

# Folders with the same requirements share one, so that Python compiles torch's modules once for them all.
checksum=$(cksum <"$root/$1/requirements.txt")
environment=$root/.venv-${checksum%% *}
"$PYTHON" -m uv venv --quiet --allow-existing --python "$PYTHON" "$environment"
# In two steps, so that all folders link to one copy of torch in uv's cache. Behind some mirrors,
# `pip install --upgrade` downloads its 5 GB again for each folder.
"$PYTHON" -m uv pip compile --quiet --refresh --python "$environment" "$root/$1/requirements.txt" |
  "$PYTHON" -m uv pip sync --quiet --python "$environment" -
echo "$environment/bin/python"
