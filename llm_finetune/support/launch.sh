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
  (cd -- "$folder" && "$python" -c "from support.runtime import default_processes as n; print(n('$device'))") | tail -n 1
}

# torchrun's own store would listen on every interface, and whoever reaches it can run code in the job. So this
# opens one on a free port of loopback first, which torchrun then shares. It also has torchrun pass SIGUSR1 on
# to the workers, and leave SIGHUP alone under nohup.
torchrun_on_loopback='
import os, signal, socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
hangup = "" if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else ",SIGHUP"
os.environ.setdefault("PET_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGQUIT,SIGUSR1" + hangup)
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1", *sys.argv[1:]])
'

# launch PROCESSES [MORE ARGS...]
launch() {
  local count=$1 cores
  shift
  if ((count > 1)) && [[ -z ${OMP_NUM_THREADS-} ]]; then
    # torchrun would give each process one thread, and print a warning about it.
    cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
    export OMP_NUM_THREADS=$((cores > count ? cores / count : 1))
  fi
  exec "$python" -c "$torchrun_on_loopback" --nproc-per-node "$count" \
    "$folder/$script" "$@" ${arguments[@]+"${arguments[@]}"}
}
