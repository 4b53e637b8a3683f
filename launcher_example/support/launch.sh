# shellcheck shell=bash
# The part of run_example.sh that is the same in every folder. PYTHON names the interpreter.
folder=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-$(command -v python3 || echo python)}

fail() {
  echo "error: $1" >&2
  exit 2
}

# read_arguments DEFAULT_SCRIPT [SCRIPT] [PROCESSES] [ARGS...] sets script, processes and arguments.
# shellcheck disable=SC2034 # run_example.sh reads processes.
read_arguments() {
  script=$1 processes=
  shift
  if [[ ${1-} == *.py ]]; then
    script=${1##*/}
    [[ -f $folder/$script || ! -f $folder/$1 ]] || script=$1 # In a directory of the folder.
    shift
  fi
  if [[ ${1-} =~ ^-?[0-9]+$ ]]; then
    [[ $1 =~ ^[1-9] ]] || fail "PROCESSES is $1. Give a whole number above 0."
    processes=$1
    shift
  fi
  arguments=("$@")
  [[ -f $folder/$script ]] || fail "$folder has no $script. Its README.md lists the scripts."
  "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))' ||
    fail "$python has no PyTorch. Install requirements.txt from $folder, or set PYTHON to one that has."
}

default_processes() {
  local device=auto
  [[ " ${arguments[*]-} " =~ \ --device[\ =]cpu\  ]] && device=cpu
  (cd -- "$folder" && "$python" -c "from support.runtime import default_processes as n; print(n('$device'))")
}

# launch PROCESSES [MORE ARGS...]
launch() {
  local count=$1 cores
  shift
  if ((count > 1)) && [[ -z ${OMP_NUM_THREADS-} ]]; then
    # torchrun would give each process one thread, and print a warning about it.
    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    export OMP_NUM_THREADS=$((cores > count ? cores / count : 1))
  fi
  # Without --local-addr, torchrun hangs on a machine whose host name does not resolve.
  exec "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$count" \
    "$folder/$script" "$@" ${arguments[@]+"${arguments[@]}"}
}
