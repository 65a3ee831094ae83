"""Counts the operations that one training step gives a GPU, on the pretend GPU of the tests.

python benchmarks/launches.py [RECIPE]
"""

import sys
from pathlib import Path

from medkdu.commands import bench
from medkdu.recipe.loading import load_recipe
from medkdu.training.batches import Batches

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from pretend_gpu import pretending

STEPS = 3


def main(recipe: str) -> None:
    totals = []
    augmenting = []
    augment = Batches.augment

    def counted(*arguments: object) -> object:
        before = gpu.launches.total()
        views = augment(*arguments)
        augmenting.append(gpu.launches.total() - before)
        return views

    Batches.augment = counted
    bench.matmul_rate = lambda hardware: 1.0
    with pretending() as gpu:
        config = load_recipe(recipe, {"train.batch_size": 32, "train.workers": 0})
        bench.bench(config, STEPS, 0, lambda: totals.append(gpu.launches.copy()))
    last = totals[-1] - totals[-2]
    print(f"{last.total()} operations a step, {augmenting[-1]} of them for augmentation")
    for name, count in last.most_common(12):
        print(f"{count:5} {name}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cifar10")
