"""What check_gpu.sh runs."""
