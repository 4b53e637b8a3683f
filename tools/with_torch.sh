#!/usr/bin/env bash
# Usage: tools/with_torch.sh newest|VERSION [examples|tests]
# Runs every example and the quick tests on another PyTorch, which uv installs in .venv-newest or .venv-VERSION.
set -euo pipefail
# shellcheck source=environment.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/environment.sh"
[[ $# == [12] && ${2-} =~ ^(examples|tests)?$ ]] ||
  fail "name a version of torch, or newest. To run only a part, add examples or tests."
use_requirements "$root/tests/requirements.txt"
cd -- "$root"

wanted=torch
[[ $1 == newest ]] || wanted=torch==$1
[[ -x .venv-$1/bin/python ]] || "$PYTHON" -m uv venv --quiet --python "$PYTHON" ".venv-$1"
"$PYTHON" -m uv pip install --quiet --upgrade --compile-bytecode --python ".venv-$1" \
  --requirement tests/requirements.txt "$wanted"

PYTHON=$root/.venv-$1/bin/python
"$PYTHON" -c 'import torch; print("== torch", torch.__version__)'
[[ ${2-} == tests ]] || ./run_distributed_examples.sh --no-warnings
[[ ${2-} == examples ]] || "$PYTHON" -m pytest -n 3 --dist worksteal -m quick
