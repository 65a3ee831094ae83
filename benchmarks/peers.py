"""Training steps of the peers, each set up as its own documentation would have a user do it.

Each function calls `after_step` at the end of every step, once the device has finished it.
"""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it asks its makers' server for the newest version
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Samples(Dataset):
    def __init__(self, count: int, draw: Callable[[int], Any]) -> None:
        self.count, self.draw = count, draw

    def __len__(self) -> int:
        return 10**5

    def __getitem__(self, index: int) -> Any:
        return self.draw(index % self.count)


def loader(count: int, draw: Callable[[int], Any], batch: int) -> DataLoader:
    return DataLoader(
        Samples(count, draw), batch, shuffle=True, drop_last=True, num_workers=min(8, os.cpu_count() or 1)
    )


def loop(model: nn.Module, loss: Callable, batches: Iterable, bf16: bool, steps: int, after_step: Callable) -> None:
    optimiser = torch.optim.SGD(model.to(DEVICE).parameters(), lr=0.06, momentum=0.9)
    for views, _ in zip(batches, range(steps), strict=False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
            value = loss(*(model(view.to(DEVICE)) for view in views))
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
        value.item()
        after_step()


def resnet18(first: nn.Conv2d, head: nn.Module) -> nn.Module:
    network = torchvision.models.resnet18()
    network.conv1, network.fc = first, head
    if first.kernel_size == (3, 3):
        network.maxpool = nn.Identity()
    return network


def convnet(head: nn.Module) -> nn.Module:
    """medkdu's five-layer CNN, as a user would write it."""
    layers = []
    for inputs, outputs, stride in ((3, 32, 2), (32, 64, 2), (64, 128, 2), (128, 256, 2), (256, 256, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def lightly(root: Path, batch: int, bf16: bool, steps: int, after_step: Callable, is_small: bool = False) -> None:
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    images, transform = np.load(root / "set.npz")["x_train"], SimCLRTransform(32, cj_strength=0.5, gaussian_blur=0)
    model = resnet18(nn.Conv2d(3, 64, 3, 1, 1, bias=False), SimCLRProjectionHead(512, 512, 128))
    if is_small:
        model = convnet(SimCLRProjectionHead(256, 512, 128))
    batches = loader(len(images), lambda at: transform(Image.fromarray(images[at])), batch)
    loop(model, NTXentLoss(), batches, bf16, steps, after_step)


lightly_convnet = partial(lightly, is_small=True)


def plain_torchvision(root: Path, batch: int, bf16: bool, steps: int, after_step: Callable) -> None:
    paths = sorted(root.glob("*.jpg"))
    geometry = v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandomRotation(45)
    transform = v2.Compose([*geometry, v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5024], [0.2898])])
    head = nn.Sequential(nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128))

    def draw(at: int) -> list[torch.Tensor]:
        image = v2.functional.pil_to_tensor(Image.open(paths[at]))
        return [transform(image), transform(image)]

    def loss(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return printed_loss(torch.stack([a, b], 1).float(), torch.randn(len(a), 64, device=a.device))

    model = resnet18(nn.Conv2d(1, 64, 7, 2, 3, bias=False), head)
    loop(model, loss, loader(len(paths), draw, batch), bf16, steps, after_step)


def nidl(root: Path, batch: int, bf16: bool, steps: int, after_step: Callable) -> None:
    from monai.networks.nets import DenseNet121
    from nidl.estimators.ssl import YAwareContrastiveLearning
    from nidl.transforms import MultiViewsTransform
    from nidl.volume.transforms.augmentation import RandomErasing
    from pytorch_lightning.callbacks import LambdaCallback

    def end_step(trainer: Any, module: Any, outputs: dict, *batch: Any) -> None:
        outputs["loss"].item()
        after_step()

    stack = np.load(root / "stack.npy", mmap_mode="r")
    views = MultiViewsTransform(RandomErasing(scale=(1 / 64, 1 / 64), ratio=(1, 1)), n_views=2)
    encoder = DenseNet121(3, 1, 1)
    encoder.class_layers.out = nn.Identity()
    model = YAwareContrastiveLearning(
        encoder,
        proj_input_dim=1024,
        lr_scheduler=None,
        max_steps=steps,
        precision="bf16-mixed" if bf16 else "32-true",
        callbacks=[LambdaCallback(on_train_batch_end=end_step)],
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model.fit(loader(len(stack), lambda at: (views(np.array(stack[at])), np.float32([at])), batch))


def printed_loss(z: torch.Tensor, prior: torch.Tensor, sigma: float = 8.0) -> torch.Tensor:
    """The steps of the paper's Algorithm 2: an explicit inverse, then pairwise distances, in float32."""
    n = len(z)
    with torch.autocast(z.device.type, enabled=False):
        kernel = torch.exp(-torch.cdist(prior, prior).square() / (2 * sigma**2))
        weights = torch.inverse(kernel + 0.01 * n**0.5 * torch.eye(n, device=z.device)) @ kernel
        centroids = weights @ nn.functional.normalize(z, dim=2).mean(1)
        return torch.pdist(centroids).square().mul(-2).exp().mean().log()
