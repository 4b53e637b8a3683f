"""Train under script_checker for some steps, and end with the peak memory and the records' size."""

import json
import os
import resource
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1000))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    model(torch.randn(16, 1000)).square().mean().backward()
    optimizer.step()
dist.barrier()

scratch = json.loads(os.environ["SCRIPT_CHECKER"])["scratch"]
records = os.path.getsize(f"{scratch}/private/records.jsonl")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
sys.exit(f"peak {peak} KiB, records {records} bytes")
