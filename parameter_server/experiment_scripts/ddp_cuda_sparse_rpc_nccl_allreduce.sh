#!/usr/bin/env bash
# Sparse gradients by RPC as CUDA tensors, dense ones by NCCL. Needs a GPU for each trainer.
# Usage: bash ddp_cuda_sparse_rpc_nccl_allreduce.sh [PROCESSES] [ARGS...]. The first line of output names the device and backend.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
processes=3
if [[ ${1-} =~ ^[0-9]+$ ]]; then
  processes=$1
  shift
fi
exec bash "$here/../run_example.sh" sparse_rpc_benchmark.py "$processes" \
  --trainer ddp_sparse_rpc --device_rpc --out runs/ddp_cuda_sparse_rpc_nccl_allreduce "$@"
