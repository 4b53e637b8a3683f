"""Dicts of padded text, activation checkpointing, an LSTM, and an optimizer sharded by ZeRO."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 6)
        self.lstm = nn.LSTM(6, 6, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 2))

    def forward(self, input_ids, attention_mask, labels):
        states, _ = self.lstm(self.words(input_ids))
        pooled = (states * attention_mask[..., None]).sum(1)
        logits = checkpoint(self.head, pooled, use_reentrant=False)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def collate(texts):
    ids = nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=1)
    return {"attention_mask": ids != 1, "input_ids": ids, "labels": ids[:, 0] % 2}


os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
dist.init_process_group("nccl")
torch.manual_seed(0)
texts = [torch.randint(2, 50, (5 + number % 11,)) for number in range(144)]
sampler = DistributedSampler(texts, seed=0)
loader = DataLoader(texts, int(sys.argv[1]), sampler=sampler, collate_fn=collate)
model = nn.parallel.DistributedDataParallel(Classifier().to("cuda:0"))
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
torch.cuda.manual_seed(dist.get_rank())  # Dropout draws from the GPU's generator.
for epoch in range(3):
    sampler.set_epoch(epoch)
    for batch in loader:
        model(**{name: value.cuda() for name, value in batch.items()})["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
