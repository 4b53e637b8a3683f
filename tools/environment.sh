# shellcheck shell=bash
# Sourced by the project's commands, to find or make a Python that has what they need.
root=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
  echo "error: $1" >&2
  exit 2
}

# find_python exports PYTHON: the one that it already names, or the active one.
find_python() {
  export PYTHON=${PYTHON:-$(command -v python3 || echo python)}
  "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    fail "$PYTHON is not Python 3.10 or later. Install one, or name it in PYTHON."
}

# use_requirements FILE keeps that Python if it has the packages, and otherwise moves PYTHON to .venv.
use_requirements() {
  find_python
  "$PYTHON" "$root/tools/has_requirements.py" "$1" && return
  if [[ ! -x $root/.venv/bin/pip ]]; then
    "$PYTHON" -m venv "$root/.venv" || fail "cannot make $root/.venv. On Debian, install python3-venv."
  fi
  PYTHON=$root/.venv/bin/python
  "$PYTHON" "$root/tools/has_requirements.py" "$1" && return
  echo "Installing $1 into $root/.venv. PyTorch can be a download of several GB."
  "$PYTHON" -m pip install --quiet --disable-pip-version-check --requirement "$1" ||
    fail "pip could not install $1. Fix what it reports above, and run this again."
}
