"""Lesson 4's idea: cut the model into stages, and let a schedule pass micro-batches from one to the next."""

from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from llama import Llama

SCHEDULES: dict[str, Any] = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


def keep_one_stage(model: Llama, ranks: DeviceMesh) -> None:
    """Remove what other stages hold. The rest keeps its names, so a snapshot fits any number of stages."""
    stage, stages, layers = ranks.get_local_rank(), ranks.size(), len(model.layers)
    for number in set(range(layers)) - set(range(layers * stage // stages, layers * (stage + 1) // stages)):
        del model.layers[str(number)]
    if stage < stages - 1:
        model.norm = model.lm_head = None
    # With tied embeddings, the last stage keeps a copy as its head.
    if stage > 0 and not (stage == stages - 1 and model.config.tie_word_embeddings):
        model.embed_tokens = None


class Stage:
    def __init__(self, model: Llama, ranks: DeviceMesh, device: torch.device, args: Namespace) -> None:
        self.model, self.group, self.stages = model, ranks.get_group(), ranks.size()
        self.first, self.last = ranks.get_local_rank() == 0, ranks.get_local_rank() == self.stages - 1
        self.tied = model.config.tie_word_embeddings and self.first != self.last
        self.scale = 1.0
        stage = PipelineStage(model, ranks.get_local_rank(), self.stages, device, group=self.group)
        if torch.__version__ < "2.10" and device.type == "cpu":
            # Its opening exchange, which only GPUs need, receives 8 bytes into 4, and gloo aborts.
            vars(stage)["_get_init_p2p_neighbors_ops"] = list
        # Left to itself, a schedule takes the mean over micro-batches, which hold unequal numbers of tokens.
        self.schedule = SCHEDULES[args.pipeline_schedule](
            stage, args.microbatches, loss_fn=lambda loss, _: loss * self.scale, scale_grads=False
        )

    def run(self, inputs: torch.Tensor, targets: torch.Tensor, scale: float | None = None) -> torch.Tensor:
        """Forward, and with a `scale` for the loss also backward. The last stage returns the loss, others 0."""
        self.scale, run = scale or 1.0, self.schedule.step if scale else self.schedule.eval
        # `targets` goes to the model, which computes its own loss. `target` is the schedule's, and is unused.
        labels = {"targets": targets, "target": targets} if self.last else {}
        losses = run(*[inputs] * self.first, **labels)
        return losses.sum(0, keepdim=True) if self.last else torch.zeros(1, device=inputs.device)

    def add_tied_gradients(self) -> None:
        """The two copies of a tied embedding stay equal if both step by the sum of their gradients."""
        if self.tied:
            ours = self.model.embed_tokens.weight.grad.to_local()
            theirs, peer = (
                torch.empty_like(ours),
                dist.get_global_rank(self.group, self.first * (self.stages - 1)),
            )
            swap = [
                dist.P2POp(dist.isend, ours, peer, self.group),
                dist.P2POp(dist.irecv, theirs, peer, self.group),
            ]
            for work in dist.batch_isend_irecv(swap):
                work.wait()
            ours += theirs

    def own_weights(self) -> list[torch.Tensor]:
        """Without the last stage's copy, which would count twice in the gradient's norm."""
        copy = self.model.embed_tokens.weight if self.tied and self.last else None
        return [weight for weight in self.model.parameters() if weight is not copy]
