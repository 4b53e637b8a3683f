"""The trainers, servers, workload and metrics of sparse_rpc_benchmark.py."""
