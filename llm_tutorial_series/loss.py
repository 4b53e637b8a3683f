"""Cross-entropy over a large vocabulary, without ever holding the logits of a whole batch.

It equals F.cross_entropy(F.linear(hidden, weight), targets, reduction="sum"). That would keep
several tensors of tokens x vocabulary, which for a small model outweigh all its other activations.
"""

from typing import Any

import torch


class LossByPieces(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, learn: bool
    ) -> Any:
        total = torch.zeros(1, device=hidden.device)
        hidden_grads = []
        weight_grad = None
        rows = max(128, hidden.shape[1])  # A piece's logits are then about as large as the weight.
        for x, labels in zip(hidden.split(rows), targets.unsqueeze(1).split(rows), strict=True):
            mask = (labels >= 0).float()
            labels = labels.clamp(min=0)
            logits = x @ weight.T
            log_probs = logits.log_softmax(dim=1, dtype=torch.float32)
            total -= (log_probs.gather(1, labels) * mask).sum()
            if not learn:
                continue
            # The logits' gradient is the softmax, less 1 at the target. Use it before it is freed.
            logits_grad = log_probs.exp_().scatter_add_(1, labels, -mask).to(logits.dtype)
            hidden_grads.append(logits_grad @ weight * mask)
            x = (x * mask).to(logits_grad.dtype)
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
    return LossByPieces.apply(
        hidden.flatten(0, 1), weight, targets.flatten(), torch.is_grad_enabled()
    )
