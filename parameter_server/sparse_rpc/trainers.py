"""Ways to train the workload with DDP. All compute the same weights."""

from argparse import Namespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import rpc
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel as DDP

from .metrics import Metrics, now
from .servers import submit, sum_repeats
from .workload import Batch, Model


class DdpTrainer:
    """The baseline: stock DDP, which all-reduces the whole of each table at every step."""

    sparse = False

    def __init__(self, group: dist.ProcessGroup, device: torch.device, args: Namespace) -> None:
        self.group = group
        self.device = device
        self.args = args
        self.module = Model(args, self.sparse).to(device)
        device_ids = None if device.type == "cpu" else [device.index]
        self.model = DDP(
            self.module, device_ids=device_ids, process_group=group, gradient_as_bucket_view=True
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=args.lr)
        self.metrics = Metrics(args.warm_up)
        self.step = 0
        self.losses: list[float] = []

    def train_step(self, batch: Batch) -> None:
        ids = [bags.to(self.device) for bags in batch[0]]
        labels = batch[1].to(self.device)
        with self.metrics.timing("step_ms", self.step, self.device):
            self.optimizer.zero_grad()
            with self.metrics.timing("forward_ms", self.step, self.device):
                loss = F.cross_entropy(self.model(ids, len(labels)), labels)
            with self.metrics.timing("backward_ms", self.step, self.device):
                loss.backward()
            self.optimizer.step()
        self.metrics.add("bytes_sent", self.step, self.payload(batch[0]))
        self.losses.append(loss.item())
        self.step += 1

    def payload(self, ids: list[torch.Tensor]) -> int:
        """The bytes of gradient in a step. A sparse table sends each used row and its index."""
        if not self.sparse:
            return sum(parameter.nbytes for parameter in self.module.parameters())
        dense = sum(parameter.nbytes for parameter in self.module.dense.parameters())
        return dense + sum(len(bags.unique()) for bags in ids) * (8 + 4 * self.args.embedding_dim)


class DdpSparseTrainer(DdpTrainer):
    """Stock DDP with sparse gradients, which gloo can all-reduce and NCCL cannot."""

    sparse = True


class DdpSparseRpcTrainer(DdpTrainer):
    """Dense buckets are all-reduced, and sparse ones averaged by the servers."""

    sparse = True

    def __init__(self, group: dist.ProcessGroup, device: torch.device, args: Namespace) -> None:
        super().__init__(group, device, args)
        self.model.register_comm_hook(self, DdpSparseRpcTrainer.hook)

    def hook(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """DDP calls this as each bucket becomes ready, while the backward pass goes on."""
        gradient = bucket.buffer()
        servers = self.args.servers
        start = now(self.device)
        if not gradient.is_sparse:
            return allreduce_hook(self.group, bucket)

        # The gradient has a row for each id in the batch, repeats included.
        rows, values = sum_repeats(gradient._indices()[0], gradient._values())
        if not self.args.device_rpc:
            rows = rows.cpu()
            values = values.cpu()
        calls = []
        for server in range(servers):
            # Every server gets a call, even an empty one, because it waits for every trainer.
            part = rows, values
            if servers > 1:
                theirs = rows % servers == server
                part = rows[theirs], values[theirs]
            call = (self.step, bucket.index(), self.group.rank(), part)
            calls.append(rpc.rpc_async(f"server{server}", submit, args=call))

        def assemble(_: Future) -> torch.Tensor:
            answers = zip(*(call.wait() for call in calls), strict=True)
            rows, means = (torch.cat(parts).to(self.device) for parts in answers)
            mean = torch.sparse_coo_tensor(rows.unsqueeze(0), means, gradient.shape)
            self.metrics.add("hook_ms", self.step, now(self.device) - start)
            return mean

        return torch.futures.collect_all(calls).then(assemble)


TRAINERS = {
    "ddp": DdpTrainer,
    "ddp_sparse": DdpSparseTrainer,
    "ddp_sparse_rpc": DdpSparseRpcTrainer,
}
