"""Cross-entropy over a large vocabulary, without ever holding the logits of a whole batch.

It equals F.cross_entropy(F.linear(hidden, weight), targets, reduction="sum"). That would keep several
tensors of tokens x vocabulary, which for a small model outweigh all its other activations.
"""

from typing import Any

import torch


class LossByPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, learn: bool
    ) -> Any:
        total, hidden_grads, weight_grad = torch.zeros(1, device=hidden.device), [], None
        rows = max(128, hidden.shape[1])  # The logits of a piece are then about as large as the weight.
        for x, wanted in zip(hidden.split(rows), targets.unsqueeze(1).split(rows), strict=True):
            counts, wanted = (wanted >= 0).float(), wanted.clamp(min=0)
            logits = x @ weight.T
            log_shares = logits.log_softmax(dim=1, dtype=torch.float32)
            total -= (log_shares.gather(1, wanted) * counts).sum()
            if learn:  # The logits' gradient is the softmax, less 1 at the target. Use it while it is here.
                error = log_shares.exp_().scatter_add_(1, wanted, -counts).to(logits.dtype)
                hidden_grads.append(error @ weight * counts)
                x = (x * counts).to(error.dtype)
                weight_grad = error.T @ x if weight_grad is None else weight_grad.addmm_(error.T, x)
        if learn:
            ctx.save_for_backward(torch.cat(hidden_grads), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * scale, weight_grad * scale, None, None


def summed_loss(hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A tensor of one number. A target below 0 does not count."""
    return LossByPieces.apply(hidden.flatten(0, 1), weight, targets.flatten(), torch.is_grad_enabled())
