#!/usr/bin/env bash
# Submit from the folder that holds fsdp.py. Arguments go to the script:
#   sbatch slurm/sbatch_run.sh --model 1b --data /shared/text.jsonl --out /shared/run
#
# EDIT the next six lines for your cluster, and add --partition or --account. With GPUs, add --gpus-per-node,
# and ask for as many tasks. The job takes all the cores and memory of its nodes. To share a node, replace the
# last two with --cpus-per-task and --mem.
#SBATCH --job-name=fsdp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --exclusive
#SBATCH --mem=0
#
# A warning ten minutes before the time limit, and one log over all requeues.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

python=${PYTHON:-python3}      # EDIT: a Python that has torch, or activate one here.
script=${SCRIPT:-fsdp.py} # EDIT: the script to run.
processes=${PROCESSES:-${SLURM_GPUS_ON_NODE:-${SLURM_NTASKS_PER_NODE:-2}}}

# After the warning, torchrun would give its workers only 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-540}
# A large model otherwise loses GPU memory to fragmentation.
export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-expandable_segments:True}

# One launcher a node gets as many CPUs as the job has on its smallest node. Slurm lists them as in 64(x2),32.
cores=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sed 's/(.*//' | sort -n | sed -n 1p)
((cores >= processes)) || echo "note: $processes ranks share $cores CPUs. Use --ntasks-per-node=$processes."
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > processes ? cores / processes : 1))}

address_of() {
  scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p'
}

# Runs on each node. Many machines resolve their own name to loopback, and then neither torchrun nor gloo
# can work out which node is the host, or by which address and interface the others reach this one.
# shellcheck disable=SC2317,SC2329 # srun calls it.
start_launcher() {
  local host=$1 python=$2 other
  shift 2
  other=$(grep -vxF -m 1 "$SLURMD_NODENAME" <(scontrol show hostnames "$SLURM_JOB_NODELIST") || true)
  if [[ -n $other && $(getent hosts "$(hostname)") =~ ^(127\.|::1|$) ]]; then
    other=$(getent ahostsv4 "$(address_of "$other")" | awk 'NR == 1 {print $1}')
    export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$(ip -o route get "$other" | sed 's/.* dev \([^ ]*\).*/\1/')}
  fi
  exec "$python" -m torch.distributed.run --local-addr "$(address_of "$SLURMD_NODENAME")" \
    --rdzv-conf "is_host=$([[ $SLURMD_NODENAME == "$host" ]] && echo 1 || echo 0)" "$@"
}

# Lists the snapshots and the cached tokens that are under the script's --out and --cache_dir.
saved_work() {
  local out cache='' previous='' word
  out=runs/$(basename "$script" .py)
  for word in "$@"; do
    case "$previous $word" in
    '--out '*) out=$word ;;
    --cache[_-]dir' '*) cache=$word ;;
    *' --out='*) out=${word#*=} ;;
    *' --cache'[_-]dir=*) cache=${word#*=} ;;
    esac
    previous=$word
  done
  for word in "$out" "${cache:-$out}"; do
    (cd -- "${word/#\~/$HOME}" 2>/dev/null &&
      find . -maxdepth 2 \( -name snapshot.pt -o -name 'step-*' -o -name '*.tokens' \) -printf '%p %T@\n') || true
  done | sort
}
work_before=$(saved_work "$@")

# This script runs on the first node, which hosts the rendezvous on a port that is free now.
port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')

warned=false
# Pass the warning on as SIGTERM, which torchrun hands to its workers. Without --batch, it does not come here.
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
trap : TERM # Pre-emption and scancel signal the launchers too. Stay until they have saved.

srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$cores" --kill-on-bad-exit=0 \
  bash -c "$(declare -f address_of start_launcher); start_launcher \"\$@\"" launcher "$SLURMD_NODENAME" "$python" \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$processes" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$(address_of "$SLURMD_NODENAME"):$port" --rdzv-id "$SLURM_JOB_ID" \
  "$script" "$@" &
launcher=$!

# Bash runs a trap only between commands, so srun is in the background. Each signal cuts `wait` short.
while true; do
  wait "$launcher" && status=0 || status=$?
  kill -0 "$launcher" 2>/dev/null || break
done

if $warned && ((status != 0)); then
  if [[ $(saved_work "$@") == "$work_before" ]]; then
    echo "error: the job saved nothing new in its time, so it is not requeued. Raise --time, and submit it again." >&2
    exit "$status"
  fi
  echo "Stopped by the warning signal. Requeueing job $SLURM_JOB_ID, to resume from its snapshot."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
