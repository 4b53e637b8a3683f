"""Cut the model into pipeline stages, and let a schedule pass micro-batches between them."""

from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from llama import Llama

SCHEDULES: dict[str, Any] = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}


def keep_one_stage(model: Llama, ranks: DeviceMesh) -> None:
    """Remove what other stages hold.

    The rest keeps its names, so a snapshot fits any number of stages.
    """
    stage = ranks.get_local_rank()
    stages = ranks.size()
    layers = len(model.layers)
    own_layers = range(layers * stage // stages, layers * (stage + 1) // stages)
    for number in range(layers):
        if number not in own_layers:
            del model.layers[str(number)]
    is_last = stage == stages - 1
    if not is_last:
        model.norm = None
        model.lm_head = None
    # With tied embeddings, the last stage keeps a copy as its head.
    if stage > 0 and not (is_last and model.config.tie_word_embeddings):
        model.embed_tokens = None


class Stage:
    def __init__(
        self, model: Llama, ranks: DeviceMesh, device: torch.device, args: Namespace
    ) -> None:
        self.model = model
        self.group = ranks.get_group()
        self.stages = ranks.size()
        self.first = ranks.get_local_rank() == 0
        self.last = ranks.get_local_rank() == self.stages - 1
        # With tied embeddings and several stages, the first and the last each hold a copy.
        at_an_end = self.first or self.last
        self.tied = model.config.tie_word_embeddings and self.stages > 1 and at_an_end
        self.scale = 1.0
        stage = PipelineStage(model, ranks.get_local_rank(), self.stages, device, group=self.group)
        if torch.__version__ < "2.10" and device.type == "cpu":
            # Skip the stage's initial send and receive, which only GPUs need. The two tensors
            # differ in size, which makes gloo abort.
            vars(stage)["_get_init_p2p_neighbors_ops"] = lambda: []
        # By default a schedule takes the mean over micro-batches, whose numbers of tokens differ.
        self.schedule = SCHEDULES[args.pipeline_schedule](
            stage, args.microbatches, loss_fn=lambda loss, _: loss * self.scale, scale_grads=False
        )

    def run(
        self, inputs: torch.Tensor, targets: torch.Tensor, scale: float | None = None
    ) -> torch.Tensor:
        """The forward pass, and with a `scale` for the loss also the backward pass.

        The last stage returns the loss, and the others return 0.
        """
        if scale is None:
            self.scale = 1.0
            run = self.schedule.eval
        else:
            self.scale = scale
            run = self.schedule.step
        # Later stages get their inputs from the stage before.
        first_inputs = [inputs] if self.first else []
        if not self.last:
            run(*first_inputs)
            return torch.zeros(1, device=inputs.device)
        # The model takes `targets`, and computes its own loss. The schedule insists on `target`.
        losses = run(*first_inputs, targets=targets, target=targets)
        return losses.sum(0, keepdim=True)

    def add_tied_gradients(self) -> None:
        """The two copies of a tied embedding stay equal if both step by their summed gradients."""
        if not self.tied:
            return
        other_stage = self.stages - 1 if self.first else 0
        peer = dist.get_global_rank(self.group, other_stage)
        ours = self.model.embed_tokens.weight.grad.to_local()
        theirs = torch.empty_like(ours)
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
