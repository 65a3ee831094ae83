"""`loss.share=auto`: short trainings with a strong kernel, a weak one and none, of which labelled scans choose one."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from medkdu.cohort.hospitals import hospitals_of
from medkdu.console import say
from medkdu.errors import listing
from medkdu.evaluation.trials import FEWEST_LABELS, can_judge, clear_winner, errors_of_scans
from medkdu.files import write_json
from medkdu.recipe.training_keys import USUAL_SHARE
from medkdu.runs.folder import KERNEL, FitFolder
from medkdu.study.fits import Fit, Sample
from medkdu.study.pretraining import Kernel, Pretraining
from medkdu.training import distributed
from medkdu.training.embedding import embed

# None is no kernel. The first is kept unless another is clearly better.
TRIAL_SHARES = (USUAL_SHARE, 0.7, None)
# The part of a training's steps that each trial takes.
TRIAL_LENGTH = 0.15
# The folder of their checkpoints, until the choice is made.
TRIALS = "trials"

_NO_KERNEL: Kernel = {"kernel": None, "sigma": None, "share": 1.0}
_SCANS_TRAINED_ON_FOR_A_JUDGE = 30
_FEWEST_JUDGES = 200
_MOST_JUDGES = 2000


def _asks_for_trials(pretraining: Pretraining) -> bool:
    return pretraining.config.loss.share == "auto" and pretraining.method.has_kernel


def judges_of_trials(pretraining: Pretraining, fit: Fit) -> Sample | None:
    """Return the labelled scans that choose a fit's kernel, or None if it has no trials."""
    config = pretraining.config
    if not _asks_for_trials(pretraining) or config.eval.label_budgets:
        return None
    affordable = len(fit.train) * config.train.epochs // _SCANS_TRAINED_ON_FOR_A_JUDGE
    most = int(np.clip(affordable, _FEWEST_JUDGES, _MOST_JUDGES))
    if pretraining.has_labelled_prior:  # the trials must then leave the judges out, and need the other scans
        most = min(most, len(set(fit.train.cohort.subjects)) // 3)
    sample = pretraining.labelled_sample(fit, most)
    return sample if any(map(can_judge, sample.targets)) else None


def check_trials(pretraining: Pretraining) -> Iterator[str]:
    """Yield a warning if `loss.share=auto` has no labels that it may choose by."""
    config = pretraining.config
    if not _asks_for_trials(pretraining):
        return
    unjudged = [fit.name for fit in pretraining.fits if not judges_of_trials(pretraining, fit)]
    if not unjudged:
        return
    if config.eval.label_budgets:
        cause = f"a choice by all labels would flatter the scores of {config.eval.budget_key}"
    elif pretraining.separate and not pretraining.fits[0].judged_by.any():
        cause = "one encoder serves every fold, and so may see no fold's labels. To choose in each fold, use select"
    else:
        cause = f"there are fewer than {FEWEST_LABELS} labelled people to judge them by, for {listing(unjudged)}"
    yield f"loss.share=auto takes {USUAL_SHARE} without trials, since {cause}."


def choose_kernel(pretraining: Pretraining, fit: Fit, folder: FitFolder, judges: Sample) -> None:
    """Hold a fit's trials, and store the kernel whose features predict the labels of `judges` best."""
    trial, trial_fit = _shortened(pretraining, fit, judges)
    sites = judges.scans.cohort.sites
    hospitals = hospitals_of(pretraining.scans.cohort.sites, pretraining.scans.cohort.site_file)
    whole_sites = np.array([hospitals[site] for site in sites])
    kernels = []
    errors = []
    for share in TRIAL_SHARES:
        name = f"share-{share}" if share else "no-kernel"
        kernel = pretraining.kernel(fit, folder, share) if share else _NO_KERNEL
        network = trial.train_with(trial_fit, folder, kernel, folder.path / TRIALS / name)
        features = embed(network, judges.scans, pretraining.config.train, f"Judging the trial {name}")
        kernels.append(kernel)
        errors.append(errors_of_scans(features, judges.targets, sites, whole_sites))
    if not distributed.is_main_process():
        return

    best = kernels[clear_winner(errors)]
    choice = f"a kernel with a share of {best['share']:.2f}" if best["kernel"] else "no kernel"
    say(f"{fit.name}: {len(judges.scans)} labelled training scans choose {choice}.")
    trials = [{"share": share, "error": float(own.mean())} for share, own in zip(TRIAL_SHARES, errors, strict=True)]
    write_json(folder.path / KERNEL, best | {"trials": trials})
    shutil.rmtree(folder.path / TRIALS)


def _shortened(pretraining: Pretraining, fit: Fit, judges: Sample) -> tuple[Pretraining, Fit]:
    """Return a trial's training, which takes whole epochs on a part of the scans and has a schedule of its own."""
    train = pretraining.config.train
    length = TRIAL_LENGTH * train.epochs
    epochs = math.ceil(length)
    scans = fit.train
    if pretraining.has_labelled_prior:  # a kernel that knew the judges' labels would win by that alone
        scans = scans.take(~np.isin(scans.cohort.subjects, judges.scans.cohort.subjects))
    scans = scans.sample(max(train.batch_size, round(len(fit.train) * length / epochs)))
    changes = {"epochs": epochs, "warmup_epochs": int(TRIAL_LENGTH * train.warmup_epochs), "pair_sites": False}
    config = pretraining.config.model_copy(update={"train": train.model_copy(update=changes)})
    return replace(pretraining, config=config), replace(fit, train=scans)
