"""A synthetic task for embedding tables under dense layers: are most of a sample's ids even?"""

from argparse import Namespace

import torch
from torch import nn

Batch = tuple[list[torch.Tensor], torch.Tensor]


class Model(nn.Module):
    def __init__(self, args: Namespace, sparse: bool) -> None:
        super().__init__()
        torch.manual_seed(args.seed)
        rows = args.table_rows
        width = args.embedding_dim
        self.tables = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(
                torch.zeros(rows, width), freeze=False, mode="sum", sparse=sparse
            )
            for _ in range(args.tables)
        )
        layers = [
            nn.Linear(width * args.tables, args.hidden_size),
            nn.Tanh(),
            nn.Linear(args.hidden_size, 2),
        ]
        self.dense = nn.Sequential(*layers)

    def forward(self, ids: list[torch.Tensor], samples: int) -> torch.Tensor:
        sums = []
        for table, bags in zip(self.tables, ids, strict=True):
            offsets = torch.arange(samples, device=bags.device) * bags.shape[1]
            sums.append(table(bags.flatten(), offsets))
        return self.dense(torch.cat(sums, dim=1))


def make_batch(args: Namespace, trainer: int, step: int) -> Batch:
    """Ids for each table, and labels.

    The chance of id n falls as (n + 1) ** -skew, as with words.
    """
    generator = torch.Generator().manual_seed(hash((args.seed, trainer, step)) % 2**63)
    uniform = torch.rand(
        args.tables, args.batch_size, args.ids, generator=generator, dtype=torch.float64
    )
    top = args.table_rows + 1
    power = 1 - args.skew
    drawn = top**uniform if power == 0 else (1 + uniform * (top**power - 1)) ** (1 / power)
    ids = (drawn.long() - 1).clamp(0, args.table_rows - 1)
    return list(ids), ((ids[0] % 2 == 0).sum(dim=1) * 2 > args.ids).long()
