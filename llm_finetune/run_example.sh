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
# Without --local-addr, torchrun hangs on a machine whose host name does not resolve.
exec "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$processes" \
  "$here/finetune.py" "$@"
