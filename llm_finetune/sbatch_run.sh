#!/usr/bin/env bash
# Submit from this folder. Arguments go to finetune.py, unless the first names dpo.py or grpo.py:
#   sbatch sbatch_run.sh --model /shared/model --data /shared/chats.jsonl --out /shared/run
#
# EDIT these for your cluster, and add --gpus-per-node. There is one task a node: torchrun.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#
# Ten minutes before the limit, torchrun gets SIGTERM and the ranks save. Submit again to carry on.
#SBATCH --signal=TERM@600
set -euo pipefail

[[ ${1-} == *.py ]] || set -- finetune.py "$@"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540 # torchrun would allow the save 30 s.
host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun "${PYTHON:-python3}" -m torch.distributed.run \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-2}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-endpoint "$host:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id "$SLURM_JOB_ID" \
  "$@"
