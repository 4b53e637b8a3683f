"""A GAN: two models and two optimizers that take turns, and an average of the generator's weights.

    torchrun --standalone --nproc-per-node 2 gan.py

Each model has a DDP wrapper of its own. The average is what gets scored, drawn and exported.
"""

from argparse import Namespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import Dataset
from torchvision.utils import save_image

import basics
import sample
from support.runtime import count, one_line_errors
from support.saving import replacing_result

NOISE = 32  # The length of the generator's input.


class WithNoise(Dataset):
    """The loader seeds each sample, so its noise is the same at any world size."""

    def __init__(self, images: Any) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index], torch.randn(NOISE)


def make_data() -> tuple[WithNoise, WithNoise]:
    """Put your own images here, as channels x height x width, from -1 to 1."""
    train = sample.images("train").tensors[0].unsqueeze(1) * 2 - 1
    test = sample.images("t10k").tensors[0].unsqueeze(1) * 2 - 1
    return WithNoise(train), WithNoise(test)


def make_generator() -> nn.Module:
    # Without normalisation, some runs stall far from the data. LayerNorm, unlike BatchNorm, does
    # not depend on how the batch is shared among the ranks.
    return nn.Sequential(
        nn.Linear(NOISE, 128),
        nn.LayerNorm(128),
        nn.SiLU(),
        nn.Linear(128, 256),
        nn.LayerNorm(256),
        nn.SiLU(),
        nn.Linear(256, 784),
        nn.Tanh(),
        nn.Unflatten(1, (1, 28, 28)),
    )


def make_discriminator() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 256),
        nn.SiLU(),
        nn.Linear(256, 128),
        nn.SiLU(),
        nn.Linear(128, 1),
    )


def make_optimizer(model: nn.Module, args: Namespace) -> torch.optim.Optimizer:
    if args.optimizer == "sgd":
        return torch.optim.SGD(model.parameters(), lr=args.lr)
    return torch.optim.Adam(model.parameters(), lr=args.lr, betas=(0.5, 0.999))


def discriminator_step(
    discriminator: DDP,
    optimizer: torch.optim.Optimizer,
    real: torch.Tensor,
    fake: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    # One call for both. DDP rewrites the buffers at each call, which fails the backward pass of an
    # earlier call that has saved them, as BatchNorm does.
    both = torch.cat([real, fake.detach()])
    on_real, on_fake = discriminator(both).chunk(2)
    loss = (F.softplus(-on_real) + F.softplus(on_fake)).sum() * scale
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def generator_step(
    discriminator: DDP,
    optimizer: torch.optim.Optimizer,
    real: torch.Tensor,
    fake: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    # The discriminator only passes the gradient on. Frozen and without DDP, it neither computes
    # nor all-reduces gradients of its own.
    trained = [weight for weight in discriminator.parameters() if weight.requires_grad]
    for weight in trained:
        weight.requires_grad_(False)
    # Beside the real ones again. BatchNorm on the fakes alone would hide their mean and scale.
    _, on_fake = discriminator.module(torch.cat([real, fake])).chunk(2)
    loss = F.softplus(-on_fake).sum() * scale
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for weight in trained:
        weight.requires_grad_(True)
    return loss.detach()


def moments(images: torch.Tensor) -> torch.Tensor:
    """The count, the sums and the sums of products of some features, as one matrix.

    FID takes Inception's features. These are the pixels, pooled to 7 x 7, which need no download.
    """
    features = F.adaptive_avg_pool2d(images, 7).flatten(1).cpu().double()
    with_ones = F.pad(features, (1, 0), value=1)
    return with_ones.T @ with_ones


def mean_and_covariance(own_sums: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Over all ranks. Their sums add up, and their distances would not."""
    # As objects, since an accelerator's backend takes no CPU tensor, and some have no float64.
    of_ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_ranks, own_sums)
    sums = torch.stack(of_ranks).sum(dim=0)
    means = sums / sums[0, 0]
    mean = means[0, 1:]
    return mean, means[1:, 1:] - mean.outer(mean)


@torch.no_grad()
def evaluate(average: nn.Module, test: Any, device: torch.device, args: Namespace) -> float:
    """The Fréchet distance between the held-out images and as many fakes. Lower is better."""
    basics.share_buffers(average)
    real_sums = torch.zeros_like(moments(test[0][0].unsqueeze(0)))
    fake_sums = torch.zeros_like(real_sums)
    for real, noise in basics.held_out_loader(test, args):
        real_sums += moments(real)
        fake_sums += moments(average(noise.to(device)))
    real_mean, real_covariance = mean_and_covariance(real_sums)
    fake_mean, fake_covariance = mean_and_covariance(fake_sums)
    overlap = torch.linalg.eigvals(real_covariance @ fake_covariance).sqrt().real.sum()
    spread = real_covariance.trace() + fake_covariance.trace() - 2 * overlap
    return ((real_mean - fake_mean).square().sum() + spread).item()


@torch.no_grad()
def draw_samples(average: nn.Module, device: torch.device, args: Namespace) -> None:
    if dist.get_rank() == 0:
        noise = torch.randn(64, NOISE, generator=torch.Generator().manual_seed(0))
        fakes = average(noise.to(device)).cpu()
        with replacing_result(args.out / "samples.png") as file:
            save_image((fakes + 1) / 2, file, format="png")


@one_line_errors
def main(args: Namespace) -> None:
    device = basics.ddp_setup(args)
    run = basics.Run(args)
    basics.seed_from(args.seed)
    train, test = make_data()

    generator = DDP(make_generator().to(device))
    discriminator = DDP(make_discriminator().to(device))
    real, noise = torch.utils.data.default_collate([train[0], train[1]])
    basics.warm_up(generator, noise.to(device))
    basics.warm_up(discriminator, real.to(device))
    generator_optimizer = make_optimizer(generator, args)
    discriminator_optimizer = make_optimizer(discriminator, args)
    # The weights are the same on every rank, so their average needs no communication.
    update = get_ema_multi_avg_fn(1 - 1 / args.average_steps)
    average = AveragedModel(generator.module, multi_avg_fn=update).eval()

    parts: dict[str, Any] = {
        "MODEL_STATE": generator.module,
        "OPTIMIZER_STATE": generator_optimizer,
        "DISCRIMINATOR_STATE": discriminator.module,
        "DISCRIMINATOR_OPTIMIZER_STATE": discriminator_optimizer,
        "AVERAGE_STATE": average,  # With its count of updates. Without, it would start again.
    }
    run.resume(parts, *basics.identify(train, test, args))

    def evaluate_if_due() -> None:
        if run.evaluation_is_due:
            with run.evaluating():
                distance = evaluate(average.module, test, device, args)
            run.report(test_distance=distance)
            run.save()

    evaluate_if_due()
    # DDP divides the gradients by the world size. Undo that, and divide by the global batch.
    scale = dist.get_world_size() / args.global_batch_size
    for real, noise in run.steps(basics.training_loader(train, run.step, args)):
        real = real.to(device)
        fake = generator(noise.to(device))
        discriminator_loss = discriminator_step(
            discriminator, discriminator_optimizer, real, fake, scale
        )
        generator_loss = generator_step(discriminator, generator_optimizer, real, fake, scale)
        average.update_parameters(generator.module)
        run.finish_step(train_loss=generator_loss, discriminator_loss=discriminator_loss)
        evaluate_if_due()

    draw_samples(average, device, args)
    run.save_weights(average.module.state_dict())
    run.close()


if __name__ == "__main__":
    parser = basics.arguments(__doc__, steps=1000, rates={"adam": 0.001, "sgd": 0.05})
    parser.add_argument(
        "--average_steps", type=count, default=50, help="about how many the average spans"
    )
    parser.set_defaults(eval_every=200)
    main(parser.parse())
