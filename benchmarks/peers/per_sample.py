"""Fashion-MNIST as it is usually loaded: through torchvision's transforms, a sample at a time."""

from pathlib import Path

from torch.utils.data import Dataset


def usual_dataset(root: str | Path, train: bool = True) -> Dataset:
    from torchvision import datasets, transforms

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
    return datasets.FashionMNIST(root, train, transform)
