"""Augmentation, the loss and embedding, each alone against their usual forms: python benchmarks/parts.py"""

import json
import time
from collections.abc import Callable

import numpy as np
import torch
import torchio as tio
from peers import DEVICE, printed_loss
from torchvision.transforms import v2

from medkdu import KernelDecoupledUniformity
from medkdu.commands.bench import summarise
from medkdu.data.augmentation import Cutout
from medkdu.data.scans import as_float
from medkdu.images.modalities import modality_named
from medkdu.networks.encoders import random_network
from medkdu.recipe.loading import load_recipe
from medkdu.training.hardware import choose_hardware
from medkdu.training.memory import reusing_memory


class TorchioCutout(tio.IntensityTransform):
    """Cutout as it is written for TorchIO, a scan at a time."""

    cutout = Cutout()

    def apply_transform(self, subject: tio.Subject) -> tio.Subject:
        for image in self.get_images(subject):
            image.set_data(self.cutout.on_one_image(image.data.clone()))
        return subject


def race(count: int, **sides: Callable[[], object]) -> dict[str, dict]:
    """In turn, so that a slow moment of the machine falls on both."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(9):
        for name, work in sides.items():
            started = time.perf_counter()
            work()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: summarise(seconds[2:], count) for name, seconds in times.items()}


def augmentation(recipe: str, images: torch.Tensor, theirs: Callable, keys: dict | None = None) -> dict[str, dict]:
    """Both sides turn stored images into a float batch of two views each."""
    config, random = load_recipe(recipe, keys), np.random.default_rng(0)
    transforms = modality_named(config.modality).augmentation(config).batched

    def ours() -> torch.Tensor:
        views = as_float(images.to(DEVICE))[:, None].expand(-1, 2, *images.shape[1:]).contiguous().flatten(0, 1)
        for transform in transforms:
            views = transform(views, random.random((len(views), transform.draws + 1)))
        return views

    return race(
        2 * len(images), medkdu=ours, peer=lambda: torch.stack([theirs(x) for x in images for _ in "ab"]).to(DEVICE)
    )


def loss() -> dict[str, dict]:
    z, prior = torch.randn(1024, 2, 128, device=DEVICE, requires_grad=True), torch.randn(1024, 64, device=DEVICE)
    ours = KernelDecoupledUniformity(sigma=8.0)
    torch.testing.assert_close(ours(z, prior), printed_loss(z, prior), atol=1e-4, rtol=0)
    return race(1, medkdu=lambda: ours(z, prior).backward(), peer=lambda: printed_loss(z, prior).backward())


@torch.no_grad()
def embedding(recipe: str, count: int) -> dict[str, dict]:
    """The same network and weights, as medkdu runs it to embed a cohort and as it is."""
    config = load_recipe(recipe, {"model.weights": None})
    plain = random_network(config).eval().to(DEVICE)
    tuned = random_network(config).eval()
    hardware = choose_hardware(config.train.model_copy(update={"precision": "fp32"}))
    hardware.place(tuned)
    images = torch.randn(count, *config.input_shape, device=DEVICE)
    with hardware.inference(tuned):
        torch.testing.assert_close(tuned(images), plain(images), atol=1e-3, rtol=1e-3)
        return race(count, medkdu=lambda: tuned(images), peer=lambda: plain(images))


def main() -> None:
    to_float, flip = v2.ToDtype(torch.float32, scale=True), v2.RandomHorizontalFlip()
    colour = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v2.RandomGrayscale(0.2)
    small = v2.Compose([v2.RandomResizedCrop(32), flip, *colour, to_float])
    large = v2.Compose(
        [v2.RandomResizedCrop(224), flip, v2.RandomRotation(45, v2.InterpolationMode.BILINEAR), to_float]
    )
    cutout = tio.Compose([TorchioCutout()])
    with reusing_memory():
        found = {
            "cutout 128³": augmentation("bipolar", torch.randn(8, 1, 128, 128, 128), cutout),
            "augmentation 32 px": augmentation(
                "cifar10", torch.randint(256, (128, 3, 32, 32), dtype=torch.uint8), small, {"augment": "all"}
            ),
            "augmentation 224 px": augmentation(
                "chexpert", torch.randint(256, (64, 1, 224, 224), dtype=torch.uint8), large
            ),
            "kernel loss": loss(),
            "embedding, convnet at 32 px": embedding("cifar10-cpu", 256),
            "embedding, convnet at 40×48×40": embedding("ixi-cpu", 54),
            "embedding, ResNet18 at 224 px": embedding("chexpert", 32),
            "embedding, ResNet18 at 32 px": embedding("cifar10", 256),
            "embedding, DenseNet121 at 128³": embedding("bipolar", 2),
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
