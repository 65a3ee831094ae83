"""Sentences on how a run's models were trained and chosen, in Markdown."""

from collections.abc import Iterator, Mapping
from typing import Any

from medkdu.methods import METHODS
from medkdu.model.info import ModelInfo
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.training import Train
from medkdu.reports import findings
from medkdu.reports.content import Content
from medkdu.reports.findings import counted, joined
from medkdu.reports.manuscript.formats import markdown_text as plain
from medkdu.reports.manuscript.references import cite
from medkdu.reports.participants import size_of

_OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "lars": "LARS"}
_OBJECTIVES = {
    "kdu": "the Kernel Decoupled Uniformity loss",
    "du": "the Decoupled Uniformity loss",
    "simclr": "SimCLR",
    "debiased": "debiased contrastive learning",
    "alignuniform": "the alignment and uniformity losses",
    "yaware": "y-aware InfoNCE",
    "cclk": "CCLK",
    "byol": "BYOL",
    "mocov2": "MoCo v2",
    "mocov3": "MoCo v3",
    "ifm": "implicit feature modification",
    "cmc": "Contrastive Multiview Coding",
    "genesis": "Models Genesis",
    "supervised": "the targets' labels",
}
_PRIORS = {
    "vae": "the code of a variational autoencoder ({dim} dimensions)",
    "dcgan": "the features of a DCGAN's discriminator",
    "pca": "up to {dim} principal components of the images",
    "columns": "the columns {columns}",
    "attributes": "the data set's own attributes",
    "atlas": "regional volumes",
    "gloria": "the features of GLoRIA",
    "hub": "the features of the pretrained model {model}",
    "file": "features from a file",
    "run": "the features of another run's encoder",
}


def training_facts(content: Content) -> dict[str, str]:
    config = content.config
    if config is None:
        return {"model": f"The model was {plain(content.results['method_label'])}."}
    facts = {
        "selection": " ".join(_selection(content, config)),
        "ensemble": _ensemble(content),
        "inputs": _inputs(content),
    }
    if not config.traits.has_images:
        return facts
    return facts | {
        "model": _network(config),
        "initialisation": _initialisation(content),
        "training": " ".join(_training(content, config)),
    }


def _initialisation(content: Content) -> str:
    start = content.results["provenance"].get("start")
    if not start:
        return "It started from random weights."
    trained = f", which medkdu had trained on {size_of(content.start)}" if content.start else ""
    return f"It started from the weights {plain(start['name'])}{trained} [AUTHOR: say how they were made]."


def _vae_settings(config: Config) -> Mapping[str, Any] | None:
    return METHODS[config.method].vae(config) if config.method in METHODS else None


def _network(config: Config) -> str:
    if _vae_settings(config):
        return f"The encoder was that of a variational autoencoder{cite('vae')}, with a code of {config.prior.dim}."
    model = config.model
    text = f"The encoder was a {config.traits.axes}D {plain(model.encoder)}{cite(model.encoder)}"
    if model.freeze:
        text += f", frozen up to {plain(model.freeze)}"
    layers = model.layers or ((model.head_layer,) if model.head_layer else ())
    if layers:
        text += f", read at its resolution {joined(list(map(str, layers)))}"
    if max(model.grid) > 1:
        text += f", pooled to a grid of {' × '.join(map(str, model.grid))} cells"
    return text + (", and averaged over each image and its mirror image." if model.mirror else ".")


def _training(content: Content, config: Config) -> Iterator[str]:
    provenance, train = content.results["provenance"], config.train
    fits = provenance["fits"]
    if not fits[0]["scans"]:
        yield "It was not trained further."
        return
    where = "once" if len(fits) == 1 else "anew on each fold's training scans"
    if _vae_settings(config):
        yield f"It was trained {where}, for {counted(config.prior.epochs or train.epochs, 'epoch')}."
        return
    objective = _OBJECTIVES.get(config.method, f"the objective {plain(config.method)}") + cite(config.method)
    batch = min(train.batch_size, *(fit["scans"] for fit in fits))
    yield (
        f"It was trained {where} with {objective}, for {counted(train.epochs, 'epoch')} in batches of {batch}, by "
        f"{_optimiser(train)}."
    )
    method = METHODS.get(config.method)
    if method is None or method.augmented:
        views = method.views if method and method.views else train.views
        transforms = [
            plain(_with_options(name, options)) for entry in config.augment for name, options in entry.items()
        ]
        yield f"Each scan gave {counted(views, 'view')}, " + (
            f"by {joined(transforms)}." if transforms else "unaugmented."
        )
    kernels = [fit["kernel"] for fit in fits if fit["kernel"]]
    if kernels:
        yield f"The kernel ({config.loss.kernel}{_bandwidth(config, kernels)}) was taken over {_prior(config)}."
    if train.pair_sites:
        yield f"Each scan was batched with a like one from another site, by {_prior(config)}."
    marked = dict.fromkeys(score["target"] for score in content.results["scores"] if "supervised" in score["marks"])
    targets = [plain(name) for name in marked if name in content.results["targets"]]
    if targets:
        yield f"Pretraining used the training scans' labels of {joined(targets)}."


def _optimiser(train: Train) -> str:
    settings = [f"learning rate {train.lr:g}", f"weight decay {train.weight_decay:g}"]
    if train.optimizer in ("sgd", "lars"):
        settings.append(f"momentum {train.momentum:g}")
    schedules = {"constant": "no decay of the rate", "cosine": "cosine decay"}
    settings.append(schedules.get(train.schedule, f"the rate × {train.step_factor:g} every {train.step_epochs} epochs"))
    if train.warmup_epochs:
        settings.append(f"{counted(train.warmup_epochs, 'epoch')} of warm-up")
    return f"{_OPTIMISERS[train.optimizer]} ({', '.join(settings)})"


def _with_options(name: str, options: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{key} {_spoken(value)}" for key, value in options.items())
    return f"{name} ({arguments})" if arguments else name


def _spoken(value: object) -> str:
    return "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _bandwidth(config: Config, kernels: list[dict[str, Any]]) -> str:
    sigmas = sorted(kernel["sigma"] for kernel in kernels if kernel["sigma"])
    if not sigmas:
        return ""
    text = ", σ = " + " to ".join(dict.fromkeys(f"{sigma:.3g}" for sigma in (sigmas[0], sigmas[-1])))
    return text + (", set on the training scans" if config.loss.sigma == "auto" else "")


def _prior(config: Config) -> str:
    prior = config.prior
    names = {
        "dim": prior.dim,
        "columns": joined(list(map(plain, prior.columns))),
        "model": plain(prior.model or "given"),
    }
    text = _PRIORS[prior.kind].format(**names) if prior.kind in _PRIORS else f"the prior {plain(prior.kind)}"
    text += cite(prior.kind)
    if prior.with_columns:
        text += f", beside {joined(list(map(plain, prior.with_columns)))}"
    if prior.remove:
        text += f", with {joined(list(map(plain, prior.remove)))} regressed out"
    return text + (", whitened" if prior.whiten else "")


def _selection(content: Content, config: Config) -> Iterator[str]:
    settings = config.eval
    if settings.harmonise != "none":
        how = f"harmonised by ComBat{cite('combat')}" if settings.harmonise == "combat" else "centred"
        yield f"Inside each fold, the training sites' features were {how}."
    if settings.residualise:
        yield f"Inside each fold, {joined(list(map(plain, settings.residualise)))} were regressed out of the features."
    probes = {"linear": "a penalised linear model (logistic for classes, ridge for values)", "svm": "an SVM"}
    probe = probes.get(settings.probe, plain(settings.probe))
    if settings.probe_options:
        probe = plain(_with_options(settings.probe, settings.probe_options))
    tuned = ", whose penalty was chosen by validation inside the training scans" if settings.probe in probes else ""
    yield f"The features were read by {probe}{tuned}."
    if settings.finetune_epochs:
        epochs = counted(settings.finetune_epochs, "epoch")
        yield f"The encoder was also fine-tuned, for {epochs} at a learning rate of {settings.finetune_lr:g}."
    if content.results["provenance"].get("winners"):
        yield (
            "The model was chosen among the scored ones that need only a scan, by cross-validation inside each fold's "
            "training data."
        )
    candidates = content.results["provenance"].get("candidates")
    if candidates:
        yield (
            f"That is the base recipe. The selected model was chosen, inside each fold, among {len(candidates)} "
            f"candidates that changed it: {'; '.join(map(plain, candidates))}."
        )
        if "saved" in content.results["choices"]:
            yield f"For the saved model, the choice fell on {plain(content.results['choices']['saved'])}."
    yield "[AUTHOR: say how the recipe's other settings were chosen, and whether held-out scores had been seen.]"


def _ensemble(content: Content) -> str:
    weights = content.results.get("stack_weights")
    if not weights:
        return ""
    members = next(iter(next(iter(weights.values())).values()))
    names = joined([plain(findings.describe(member, content.results)) for member in members])
    return f"The stack was a weighted sum of {names}, with weights fitted on inner folds of the training scans."


def _inputs(content: Content) -> str:
    if not isinstance(content.saved, ModelInfo):
        return ""
    names = [name for own in (content.saved.inputs or {"": ["encoder"]}).values() for name in own]
    tabular = {"columns": "the table's features", "demographics": "the covariates"}
    taken = dict.fromkeys(tabular.get(name.partition("_")[0], "the prepared image") for name in names)
    return f"The saved model is {plain(findings.saved_label(content.saved))}. It takes {joined(list(taken))}."
