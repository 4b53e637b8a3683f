#!/usr/bin/env bash
# Submit from the folder that holds multinode.py. Arguments go to the script:
#   sbatch slurm/sbatch_run.sh 100 1 --data /path/to/images
#
# EDIT the next four lines for your cluster, and add --partition, --account or --gpus-per-node.
#SBATCH --job-name=multinode
#SBATCH --nodes=2
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#
# One launcher a node, a warning 120 s before the time limit, and one log over all requeues.
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

python=${PYTHON:-python3}                        # EDIT: a Python that has torch, or activate one here.
script=${SCRIPT:-multinode.py}                   # EDIT: the script to run.
processes=${PROCESSES:-${SLURM_GPUS_ON_NODE:-2}} # EDIT: processes a node. By default, one for each GPU.

cores=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > processes ? cores / processes : 1))}

# This script runs on the first node, which hosts the rendezvous on a port that is free now.
head=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=$("$python" -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')

warned=false
# Pass the warning on as SIGTERM, which torchrun hands to its workers. Without --batch, it does not come here.
trap 'warned=true; scancel --signal=TERM "$SLURM_JOB_ID" || true' USR1
trap : TERM # Pre-emption and scancel signal the launchers too. Stay until they have saved.

srun --cpus-per-task="$cores" --kill-on-bad-exit=0 "$python" -m torch.distributed.run \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$processes" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$head:$port" --rdzv-id "$SLURM_JOB_ID" \
  "$script" "$@" &
launcher=$!

# Bash runs a trap only between commands, so srun is in the background. Each signal cuts `wait` short.
while true; do
  wait "$launcher" && status=0 || status=$?
  kill -0 "$launcher" 2>/dev/null || break
done

if $warned && ((status != 0)); then
  echo "Stopped by the warning signal. Requeueing job $SLURM_JOB_ID, to resume from its snapshot."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
