"""The load-balancing loss of a mixture of experts, which keeps all of its experts in use."""

import re

import torch
from template import IGNORED, Sequence
from transformers import PreTrainedModel

ROUTER_NAME = re.compile(r"\.(gate|router)\.")


def balance_coefficient(model: PreTrainedModel) -> float:
    """That of the model's config, or 0 if no router trains."""
    config = model.config.get_text_config()
    trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
    if not any(map(ROUTER_NAME.search, trained)):
        return 0.0
    return getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", 0.0)) or 0.0


def balance_loss(
    model: PreTrainedModel, router_logits: tuple[torch.Tensor, ...], row: list[Sequence]
) -> torch.Tensor:
    """The Switch Transformer's loss, on transformers' scale, taken in each sequence and layer.

    Taken over a packed row, it would change with the number of ranks. A sequence counts once for
    each of its learned tokens, as it does in the other loss.
    """
    top_k = model.config.get_text_config().num_experts_per_tok
    logits = torch.stack([of_layer.flatten(0, -2) for of_layer in router_logits])
    probabilities = logits.float().softmax(-1)  # Layers x tokens x experts.
    experts = probabilities.shape[-1]
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0)
    total = probabilities.new_zeros(())
    start = 0
    for tokens, labels in row:
        own = slice(start, start + len(tokens) - 1)  # A sequence's last token is no input.
        of_layers = (chosen[:, own].mean(1) * probabilities[:, own].mean(1)).sum(-1)
        learned = sum(label != IGNORED for label in labels)
        total = total + learned * experts * of_layers.mean()
        start = own.stop
    return total
