"""Sentences on how a run was scored, and on what it found, in Markdown."""

from medkdu.evaluation.model_ids import BASELINES, ModelId, budget_name
from medkdu.methods import METHODS
from medkdu.reports import findings
from medkdu.reports.content import Content
from medkdu.reports.findings import METRIC_NAMES, joined
from medkdu.reports.manuscript.formats import markdown_text as plain
from medkdu.reports.manuscript.references import cite

# The name in results.json -> that in print, and its reference.
_SOFTWARE = {
    "torch": ("PyTorch", "pytorch"),
    "monai": ("MONAI", "monai"),
    "torchio": ("TorchIO", "torchio"),
    "scikit-learn": ("scikit-learn", "sklearn"),
}


def score_facts(content: Content) -> dict[str, str]:
    results = content.results
    has_classes = any(target.classes for target in content.held_out.targets)
    has_thresholds = any(details["operating"] for details in results["details"].values())
    has_groups = any(details["groups"] for details in results["details"].values())
    has_sites = any(len(score["by_site"]) > 1 for score in results["scores"])
    alerts = findings.headline_alerts(results)
    return {
        "baselines": _baselines(content),
        "output": _output(content, has_classes, has_thresholds),
        "metrics": _metrics(content),
        "uncertainty": _uncertainty(content),
        "permutation": _permutation(content),
        "software": _software(content),
        "explanation": "Mean occlusion maps show where the model looks (figures/map-\\*)." if content.maps else "",
        "imbalance": _imbalance(content) if has_classes else "",
        "heterogeneity": "tables/sites.csv has each site's own score, with its interval." if has_sites else "",
        "subgroups": "tables/groups.csv has the scores by sex and age band." if has_groups else "",
        "operating": "tables/operating-points.csv has sensitivity, specificity and predictive values."
        if has_thresholds
        else "",
        "performance": " ".join(
            [*map(plain, findings.opening(results, len(results["targets"]) > 2)), "scores.csv has every score."]
        ),
        "failures": " ".join(map(plain, alerts)) or "No automatic check of the leading model's predictions failed.",
        "flow": "figures/flow.svg shows the flow of scans and subjects.",
        "characteristics": "tables/cohort.csv describes the cohort by site and fold.",
        "model_files": "The run's folder model/ holds the whole model, and medkdu export writes it for other tools."
        if content.config
        else "",
        "updating": "The model was not updated after it was scored.",
    }


def _imbalance(content: Content) -> str:
    """A user's own probe or method may do either."""
    config = content.config
    if config is None or config.select or config.method not in METHODS or config.eval.probe not in ("linear", "svm"):
        return ""
    return "" if config.eval.probe_options else "Classes were neither resampled nor reweighted."


def _baselines(content: Content) -> str:
    results = content.results
    models = dict.fromkeys(ModelId.parse(score["model"]) for score in results["scores"])
    names = [findings.describe(str(model), results) for model in BASELINES if model in models]
    names = [plain(name) for name in names if name != results["method_label"]]
    text = f"The baselines, on the same folds, were {joined(names)}." if names else ""
    if ModelId.parse("demographics") in models and content.cohort.covariates:
        text += f" Demographics were {joined(list(map(plain, content.cohort.covariates)))}, less the target itself."
    budgets = sorted({model.budget for model in models} - {1})
    if budgets:
        amounts = joined([budget_name(budget) for budget in budgets])
        unit = "labelled scans" if budgets[0] > 1 else "of the training subjects' labels"
        text += f" Models were also fitted on random draws of {amounts} {unit}."
    return text.strip()


def _output(content: Content, has_classes: bool, has_thresholds: bool) -> str:
    if not has_classes:
        return "The model predicts each target's value."
    if content.config is None:
        return "Probabilities and thresholds were the saved model's own."
    text = "Probabilities were not calibrated."
    if content.results["scoring"] > 1:
        text = f"Probabilities were calibrated by Platt scaling{cite('platt')} inside the training scans."
    if has_thresholds:
        text += " Each threshold gave the best sum of sensitivity and specificity in the training scans."
    return text


def _metrics(content: Content) -> str:
    names = joined(list(dict.fromkeys(METRIC_NAMES[score["metric"]] for score in content.results["scores"])))
    names = names.replace("correlation", "Pearson correlation").replace("MAE", "mean absolute error")
    text = f"Models were scored by {names.replace('AUC', 'the area under the ROC curve')}"
    if not findings.within_sites(content.results):
        return f"{text}."
    text += ", taken within each site and then averaged"
    if not findings.is_weighted(content.results):
        return f"{text}, with each site counting equally."
    metrics = {score["metric"] for score in content.results["scores"]}
    by_classes = "n₁n₀ / (n₁ + n₀), where n₁ and n₀ are its numbers of subjects in a class and outside it"
    weights = ["its number of subjects"] if metrics != {"auc"} else []
    if "auc" in metrics:
        weights.append(f"for an AUC by {by_classes}" if weights else by_classes)
    return f"{text}. Each site was weighted by {', or '.join(weights)}."


def _permutation(content: Content) -> str:
    test = next(iter(content.results["details"].values())).get("permutation")
    if not test:
        return ""
    text = (
        f"The leading model was tested against chance by {test['permutations']:,} permutations of whole subjects' "
        f"labels within each site and fold{cite('winkler2015')}, with its held-out predictions kept fixed."
    )
    if len(set(content.held_out.folds)) > 1:
        text += " The permuted scores' variance was doubled, since the folds' models share their training data."
    return text


def _uncertainty(content: Content) -> str:
    results = content.results
    if results["scoring"] == 1:
        return "The 95% intervals are those of an earlier medkdu, and can be too narrow."
    text = "95% intervals came from the jackknife over subjects"
    if len(set(content.held_out.folds)) > 1:
        text += ", widened for cross-validation"
    text += "."
    if results["comparisons"]:
        text += " Differences between models were paired over subjects, and not corrected for their number."
    return text


def _software(content: Content) -> str:
    versions, provenance = content.results["versions"], content.results["provenance"]
    packages = [f"{name} {versions[key]}{cite(entry)}" for key, (name, entry) in _SOFTWARE.items() if key in versions]
    text = f"The study ran in medkdu {versions['medkdu']}, with Python {versions['python']}, {joined(packages)}"
    if "seed" in provenance:
        text += f", on {provenance['device']} in {provenance['precision']}, with one seed ({provenance['seed']})"
    return f"{text}."
