"""How RandBits' accuracy grows with the prior's accuracy, and with the length of training.

    python benchmarks/growth.py CIFAR DIR

CIFAR is the whole of CIFAR-10, in class folders. Only its training split is read: `randbits-small` trains on 20,000
images and is scored on 5,000 others. A stopped run goes on where it was. It writes DIR/growth.svg.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medkdu.evaluation.feature_source import fit_on
from medkdu.files import read_json, write_json
from medkdu.recipe.loading import load_recipe
from medkdu.reports.figures import canvas
from medkdu.runs.folder import RunFolder
from medkdu.study.build import build_study
from medkdu.study.run import run_study

TRAINED_ON = 20_000
SCORED_ON = 5_000
LENGTHS = (1, 2, 4, 8, 16)
USUAL_LENGTH = 4
USUAL_PRIOR = "vae"
IMAGENET = {"prior.kind": "hub", "prior.model": "timm/resnet18.a1_in1k", "prior.sees_bits": False}
PRIORS = {
    "vae": {},
    "vae-of-4-values": {"prior.dim": 4},
    "vae-of-20-epochs": {"prior.epochs": 20},
    "imagenet-at-32px": IMAGENET | {"prior.size": 32},
    "imagenet-at-64px": IMAGENET | {"prior.size": 64},
}
KNOWS_THE_BITS = "vae-of-20-epochs"
METHODS = {"kdu": "Kernel", "distill": "Distillation"}


def write_table(cifar: Path, table: Path) -> None:
    files = np.random.default_rng(0).permutation(sorted(cifar.glob("train/*/*")))[: TRAINED_ON + SCORED_ON]
    columns = {
        "path": [file.relative_to(cifar) for file in files],
        "label": [file.parent.name for file in files],
        "split": ["train"] * TRAINED_ON + ["valid"] * SCORED_ON,
    }
    pd.DataFrame(columns).to_csv(table, index=False)


def accuracies(cifar: Path, home: Path, prior: str, method: str, epochs: int) -> dict[str, float]:
    """Return the linear probe's accuracy in %, on the encoder's features and on the prior's."""
    out = home / f"{prior}-{method}-{epochs}"
    stored = home / f"{out.name}.json"
    if stored.exists():
        return {name: read_json(stored)[name] for name in ("encoder", "prior")}
    keys = {"data.root": str(cifar), "data.table": str(home / "images.csv"), "method": method, "train.epochs": epochs}
    config = load_recipe("randbits-small", keys | PRIORS[prior])
    with_this_prior = [RunFolder(path.with_suffix("")) for path in home.glob(f"{prior}-kdu-*.json")]
    fit = run_study(config, out, stop_after="embed", reused=with_this_prior).fit("train")
    data = build_study(config).data
    split, target = data.split(0), data.targets[0]
    found = {}
    for name, stored_features in (("encoder", fit.embedding()), ("prior", fit.scored_prior())):
        features = stored_features.rows(data.cohort.ids)
        predicted = fit_on(split, target, features).predict(features[split.held_out]).argmax(1)
        found[name] = 100 * float(np.mean(predicted == target.values[split.held_out]))
    write_json(stored, found)
    return found


def plot(by_prior: pd.DataFrame, by_length: pd.DataFrame) -> Figure:
    figure = Figure((2 * canvas.COLUMN, 2.8))
    left, right = figure.subplots(1, 2, sharey=True)
    for (method, name), marker in zip(METHODS.items(), "os", strict=True):
        rows = by_prior[by_prior["method"] == method].set_index("name").sort_values("prior")
        apart = rows.loc[KNOWS_THE_BITS]
        (line,) = left.plot("prior", "encoder", data=rows.drop(KNOWS_THE_BITS), marker=marker, label=name)
        left.plot(apart["prior"], apart["encoder"], marker, color=line.get_color(), fillstyle="none")
    left.plot([], [], "o", color=canvas.GREY, fillstyle="none", label="A VAE that has learned the bits")
    left.axline((40, 40), slope=1, color=canvas.GREY, linestyle="--", label="The prior alone")
    left.set(xlabel="The prior's accuracy, %", ylabel="The encoder's accuracy, %", title=f"{USUAL_LENGTH} epochs")
    right.plot(by_length["epochs"], by_length["encoder"], marker="o")
    right.axhline(by_length["prior"].iloc[0], color=canvas.GREY, linestyle="--")
    right.set(xscale="log", xlabel="Epochs", title="The VAE as the prior")
    right.set_xticks(LENGTHS, map(str, LENGTHS))
    right.minorticks_off()
    left.set_ylim(30, 70)
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def main(cifar: Path, home: Path) -> None:
    home.mkdir(parents=True, exist_ok=True)
    write_table(cifar, home / "images.csv")

    def measure(prior: str, method: str, epochs: int) -> dict:
        return {"name": prior, "method": method, "epochs": epochs} | accuracies(cifar, home, prior, method, epochs)

    by_prior = pd.DataFrame([measure(prior, method, USUAL_LENGTH) for prior in PRIORS for method in METHODS])
    by_length = pd.DataFrame([measure(USUAL_PRIOR, "kdu", epochs) for epochs in LENGTHS])
    print(by_prior.round(1), by_length.round(1), sep="\n\n")
    with canvas.styled(canvas.FOR_A_COLUMN):
        (home / "growth.svg").write_bytes(canvas.saved(plot(by_prior, by_length), "svg", dpi=140))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
