"""ddp_rpc/main.py up to its first step, noting each process's peak memory."""

import main as example
from figures import report, status_mb

if __name__ == "__main__":
    example.run_trainer = lambda *_: None
    example.main(args := example.arguments().parse())
    report(args.out, node_mb=status_mb("VmHWM"), file_mb=args.data.stat().st_size / 3e6)
