#!/usr/bin/env bash
# Usage: bash run_example.sh [finetune.py] [PROCESSES] [ARGS...]
# Launches finetune.py under torchrun, on this machine and a free port: a process for each GPU, or two on the CPU.
# Results go under the working directory. PYTHON names the interpreter.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
python=${PYTHON:-$(command -v python3 || echo python)}

if [[ ${1-} == finetune.py ]]; then
  shift
fi
if [[ ${1-} =~ ^[1-9][0-9]*$ ]]; then
  processes=$1
  shift
elif [[ " $* " =~ \ --device[\ =]cpu\  ]]; then
  processes=2
else
  processes=$("$python" -c 'import torch; a = torch.accelerator; print(a.device_count() if a.is_available() else 2)')
fi

# torchrun would give each process one thread, and print a warning about it.
cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > processes ? cores / processes : 1))}
# After Ctrl-C or SIGTERM, torchrun would allow the save only 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}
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
exec "$python" -c "$torchrun_on_loopback" --nproc-per-node "$processes" "$here/finetune.py" "$@"
