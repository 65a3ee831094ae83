"""Draws docs/images/method.svg. Its two rings are what medkdu's losses make of free points, with no network."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import medkdu
from medkdu.reports.figures import canvas

SCANS = 48
SIGMA = 10.0
AGES = torch.linspace(20, 80, SCANS)


def trained_views(has_a_kernel: bool) -> np.ndarray:
    """Return (scans, 2 views, 2) on the unit circle. A circle has many local minima, so the best of ten starts."""
    _, views = min((from_one_start(has_a_kernel, seed) for seed in range(10)), key=lambda result: result[0])
    return views


def from_one_start(has_a_kernel: bool, seed: int) -> tuple[float, np.ndarray]:
    """Return the last loss, and the views. Those of one scan start close together, as they do in a network."""
    generator = torch.Generator().manual_seed(seed)
    views = torch.randn(SCANS, 1, 2, generator=generator) + 0.1 * torch.randn(SCANS, 2, 2, generator=generator)
    optimiser = torch.optim.Adam([views.requires_grad_()], lr=0.1)
    with_kernel = medkdu.KernelDecoupledUniformity(sigma=SIGMA)
    without = medkdu.DecoupledUniformity()
    for _ in range(600):
        optimiser.zero_grad()
        loss = with_kernel(views, AGES) if has_a_kernel else without(views)
        loss.backward()
        optimiser.step()
    return loss.item(), torch.nn.functional.normalize(views.detach(), dim=2).numpy()


def draw_ring(axes: Axes, views: np.ndarray, title: str, note: str) -> None:
    """Scans that end at one place are set a little apart, so that each can be seen."""
    radii = np.random.default_rng(0).uniform(0.88, 1.12, (SCANS, 1))
    around = np.linspace(0, 2 * np.pi, 100)
    axes.plot(np.cos(around), np.sin(around), color="#cccccc", linewidth=1, zorder=0)
    axes.scatter(*(views.mean(1) * radii).T, c=AGES, s=45, edgecolors="white", linewidths=0.4)
    axes.set(title=title, xlabel=note, xticks=[], yticks=[], xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect=1)
    axes.spines[:].set_visible(False)


def draw() -> Figure:
    figure = Figure((9, 3.3))
    without, kernel, with_kernel = figure.subplots(1, 3)
    draw_ring(
        without, trained_views(False), "Augmentation alone", "Scans are spread out,\nin an order that means nothing."
    )
    likeness = torch.exp(-((AGES[:, None] - AGES) ** 2) / (2 * SIGMA**2))
    kernel.imshow(likeness, cmap="Greys", extent=(20, 80, 80, 20))
    kernel.set(title="A prior, here age, gives a kernel", xlabel="Dark pairs of scans count as alike.", ylabel="age")
    draw_ring(
        with_kernel, trained_views(True), "With the kernel", "They are spread out,\nand alike scans stay together."
    )
    figure.colorbar(with_kernel.collections[0], label="age, simulated", shrink=0.8)
    return figure


if __name__ == "__main__":
    with canvas.styled({"font.size": 10, "svg.hashsalt": "medkdu"}):
        (Path(__file__).parents[1] / "docs/images/method.svg").write_bytes(canvas.saved(draw(), "svg", dpi=100))
