"""The loss over a large vocabulary, without ever holding the logits of a whole batch.

It equals logits_loss(F.linear(hidden, weight), targets). That would keep several tensors of
tokens x vocabulary, which for a small model outweigh all its other activations.
"""

from typing import Any

import torch
import torch.nn.functional as F

IGNORED = -100  # The target of padding, and of a prompt's tokens.


def logits_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """To change the loss, edit this. It gets a row for each token, and returns their sum."""
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


class LossByPieces(torch.autograd.Function):
    """Computes each piece's gradients in the forward pass, so that its logits can be freed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, learn: bool
    ) -> Any:
        total = torch.zeros(1, device=hidden.device)
        hidden_grads = []
        weight_grad = None
        rows = max(128, hidden.shape[1] // 2)  # A piece's logits are then half the weight's size.
        for x, labels in zip(hidden.split(rows), targets.split(rows), strict=True):
            logits = (x @ weight.T).requires_grad_(learn)
            with torch.set_grad_enabled(learn):
                loss = logits_loss(logits.float(), labels)
            total += loss
            if not learn:
                continue
            (logits_grad,) = torch.autograd.grad(loss, logits)
            hidden_grads.append(logits_grad @ weight)
            x = x.to(logits_grad.dtype)
            if weight_grad is None:
                weight_grad = logits_grad.T @ x
            else:
                weight_grad.addmm_(logits_grad.T, x)
        if learn:
            ctx.save_for_backward(torch.cat(hidden_grads), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * scale, weight_grad * scale, None, None


def summed_loss(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A tensor of one number. A target below 0 does not count."""
    targets = targets.flatten()
    targets = targets.masked_fill(targets < 0, IGNORED)
    return LossByPieces.apply(hidden.flatten(0, 1), weight, targets, torch.is_grad_enabled())
