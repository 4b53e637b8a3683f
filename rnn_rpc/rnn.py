"""A word-level language model in two halves: in one process, or joined by RPC."""

from __future__ import annotations

from argparse import Namespace

import torch
import torch.distributed as dist  # Not its rpc, so that generate.py runs where PyTorch has none.
import torch.nn.functional as F
from torch import nn

State = tuple[torch.Tensor, ...] | None


class Words(nn.Module):
    """The half that grows with the vocabulary: the embedding, and the decoder that shares its
    weights.

    `embed` and `loss` take and return CPU tensors, as RPC needs, and compute on the module's
    device.
    """

    def __init__(self, vocab_size: int, args: Namespace) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, args.hidden_size)
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        self.dropout = nn.Dropout(args.dropout)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def decode(self, outputs: torch.Tensor) -> torch.Tensor:
        return F.linear(outputs.to(self.bias.device), self.embedding.weight, self.bias)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        # The caller's no_grad does not cross RPC, so the mode decides whether to build a graph.
        with torch.set_grad_enabled(self.training):
            return self.dropout(self.embedding(tokens.to(self.bias.device))).cpu()

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Summed over tokens.

        Computed here, one number travels back in place of a logit for every word.
        """
        with torch.set_grad_enabled(self.training):
            logits = self.decode(outputs.flatten(0, 1))
            return F.cross_entropy(
                logits, targets.flatten().to(logits.device), reduction="sum"
            ).cpu()

    def set_training(self, mode: bool) -> None:
        self.train(mode)  # Called remotely, train() itself would send the whole module back.

    def parameter_rrefs(self) -> list[dist.rpc.RRef]:
        return [dist.rpc.RRef(parameter) for parameter in self.parameters()]


class Core(nn.Module):
    """The recurrent half.

    It takes and returns CPU tensors too; only its state stays on the device.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        between_layers = args.dropout if args.layers > 1 else 0
        self.lstm = nn.LSTM(args.hidden_size, args.hidden_size, args.layers, dropout=between_layers)
        self.dropout = nn.Dropout(args.dropout)

    def forward(self, embedded: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        outputs, state = self.lstm(embedded.to(next(self.parameters()).device), state)
        # Truncated back-propagation: the next window gets the state's values, but not its history.
        return self.dropout(outputs).cpu(), tuple(part.detach() for part in state or ())


class LanguageModel(nn.Module):
    """The whole model in one process. checkpoint.pt is its state_dict."""

    def __init__(self, vocab_size: int, args: Namespace) -> None:
        super().__init__()
        self.words = Words(vocab_size, args)
        self.core = Core(args)

    def forward(
        self, tokens: torch.Tensor, targets: torch.Tensor, state: State
    ) -> tuple[torch.Tensor, State]:
        outputs, state = self.core(self.words.embed(tokens), state)
        return self.words.loss(outputs, targets), state


class SplitLanguageModel(nn.Module):
    """The same model with `words` on another worker. Distributed autograd records the two calls."""

    def __init__(self, words: dist.rpc.RRef, core: nn.Module) -> None:
        super().__init__()
        self.words = words
        self.core = core

    def forward(
        self, tokens: torch.Tensor, targets: torch.Tensor, state: State
    ) -> tuple[torch.Tensor, State]:
        outputs, state = self.core(self.words.rpc_sync().embed(tokens), state)
        return self.words.rpc_sync().loss(outputs, targets), state

    def train(self, mode: bool = True) -> SplitLanguageModel:
        # An RRef is no submodule, so it would not be told.
        self.words.rpc_sync().set_training(mode)
        return super().train(mode)

    def parameter_rrefs(self) -> list[dist.rpc.RRef]:
        return self.words.rpc_sync().parameter_rrefs() + [
            dist.rpc.RRef(p) for p in self.core.parameters()
        ]
