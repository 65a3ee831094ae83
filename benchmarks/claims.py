"""Does a kernel's purity rank the final accuracy on CIFAR-10? python benchmarks/claims.py CIFAR DIR"""

import sys
from pathlib import Path

from scipy.stats import spearmanr

from medkdu.commands.diagnose import Options, diagnose
from medkdu.evaluation.feature_source import fit_on
from medkdu.files import read_json
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study
from medkdu.study.run import run_study
from medkdu.study.sources import own_source

PRIORS = {
    "2 components": {"prior.dim": 2},
    "6 components": {"prior.dim": 6},
    "24 components": {"prior.dim": 24},
    "24 that saw the bits": {"prior.dim": 24, "prior.sees_bits": True},
    "512, whitened": {"prior.dim": 512},
    "the label": {"prior.kind": "columns", "prior.columns": "label", "prior.supervised": True},
}
SHORT = {"data.root": sys.argv[1], "train.epochs": 3, "train.batch_size": 128}


def measure(recipe: str, keys: dict, out: Path) -> tuple[float, dict]:
    """The linear probe's test accuracy, and the diagnosis, which sees the training split alone."""
    config = load_recipe(recipe, SHORT | keys)
    run, study = run_study(config, out, stop_after="embed"), build_study(config)
    split, target = study.data.split(0), study.data.targets[0]
    features = own_source(study, run).features(split)
    predicted = fit_on(split, target, features).predict(features[split.held_out]).argmax(1)
    diagnose(config, out, Options())
    return (predicted == target.values[split.held_out]).mean(), read_json(run.diagnosis)["folds"][0]


def priors(home: Path) -> None:
    rows = []
    for at, (name, keys) in enumerate(PRIORS.items()):
        accuracy, found = measure("randbits-cpu", keys, home / f"prior-{at}")
        rows.append([accuracy, found["kernels"][0]["label_purity"]["value"]])
        print("{}: accuracy {:.3f}, purity {:.3f}".format(name, *rows[-1]), flush=True)
    for name, some in (("all", rows), ("without the label", rows[:-1])):
        print(f"Spearman's ρ of purity with accuracy, {name}: {spearmanr(some).statistic:.2f}")


if __name__ == "__main__":
    priors(Path(sys.argv[2]))
