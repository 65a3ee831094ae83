"""Changes one thing at a time in ixi-best, and compares each with it.

medkdu run ixi-best data.root=IXI --out BEST
python benchmarks/ablation.py BEST DIR [NAME ...]

Each is a run with those keys. Where pretraining is untouched, BEST's is reused.
"""

import sys
from pathlib import Path

import medkdu
from medkdu.recipe.loading import parse_overrides

SAME_ENCODER = {
    "global-pooling": "model.layers=3 model.grid=1",
    "three-layers": "model.layers=1,2,3",
    "no-mirror": "model.mirror=false",
    "centre": "eval.harmonise=centre eval.adapt=true",
}
TRAINED = {
    "simclr": "method=simclr prior.kind=none",
    "cutout-only": "augment=Cutout",
    "paired-sites": "train.pair_sites=true",
    "combined": "prior.kind=pca prior.dim=32 prior.remove=site prior.with_columns=age,sex",
}


if __name__ == "__main__":
    best, home = Path(sys.argv[1]), Path(sys.argv[2])
    changes = SAME_ENCODER | TRAINED
    names = sys.argv[3:] or list(changes)
    for name in names:
        medkdu.run(best / "config.yaml", home / name, parse_overrides(changes[name].split()), reuse=best)
    print(medkdu.compare([best, *(home / name for name in names)]))
