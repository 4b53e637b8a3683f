#!/usr/bin/env bash
# Usage: ./run_tests.sh [--ci | --all] [PYTEST ARGS...]
# Runs ruff, mypy, shellcheck and pytest: with no arguments, the tests that take a few minutes together.
# --ci runs those that every change must pass, and --all every case of them. Both download packages and a
# small model. `-m slow` and `-m hardware` select the rest.
set -euo pipefail
# shellcheck source=tools/environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/tools/environment.sh"
use_requirements "$root/tests/requirements.txt"
cd -- "$root"

if [[ ${1-} == --ci ]]; then
  set -- -m 'not exhaustive and not slow and not hardware' "${@:2}"
elif [[ ${1-} == --all ]]; then
  set -- -m 'not slow and not hardware' "${@:2}"
elif (($# == 0)); then
  set -- -m 'not thorough and not slow and not hardware'
fi

"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
# A folder at a time, because each has its own `support` and several have a `main`.
for folder in $(cut -d ' ' -f 1 tools/installed/folders.txt) benchmarks; do
  "$PYTHON" -m mypy "$folder"
done
"$PYTHON" -m mypy --explicit-package-bases tools
programs=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
PATH=$programs:$PATH shellcheck --external-sources --source-path=SCRIPTDIR .ci/run ./*.sh ./*/*.sh ./*/*/*.sh
# Jobs spend much of their time waiting, so three at once suit two cores. With -n 0, they run one by one.
exec "$PYTHON" -m pytest -n 3 --dist worksteal "$@"
