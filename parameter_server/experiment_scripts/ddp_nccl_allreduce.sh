#!/usr/bin/env bash
# The baseline: every gradient by all-reduce, on NCCL with GPUs and on gloo without.
# Usage: bash ddp_nccl_allreduce.sh [PROCESSES] [ARGS...]. The first line of output names the device and backend.
set -euo pipefail
here=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
processes=3
if [[ ${1-} =~ ^[0-9]+$ ]]; then
  processes=$1
  shift
fi
exec bash "$here/../run_example.sh" sparse_rpc_benchmark.py "$processes" \
  --trainer ddp --out runs/ddp_nccl_allreduce "$@"
