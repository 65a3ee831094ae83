"""What is known of how well each figure of `medkdu diagnose` predicts accuracy.

The terminal, the page and diagnosis.json all quote these sentences. Their figures are those of docs/results.md.
"""

from medkdu.reports.findings import Record

NOT_BY_THE_LEAST_SUM = "Do not choose a strength by the least sum: in medkdu's own check, that one trained worst."

KNOWN = {
    "check": (
        "The one check against accuracy is small: a small CNN on CIFAR-10, three epochs, one seed, accuracies good to "
        "about ±2 points. There is none on MRI or X-rays. To choose, train each candidate."
    ),
    "purity": (
        "On images with random bits added, label purity ranked five priors roughly as accuracy did (Spearman's ρ "
        "0.90). With the label itself as a sixth, ρ was 0.77: that purest prior gave 36.1%, and the best 41.2%. "
        "Purity across sites was not checked."
    ),
    "epsilon": "ε did not rank the priors: ρ with accuracy was 0.20, where the theory expects a negative one.",
    "warnings": (
        "The warnings' thresholds were not checked against accuracy. On IXI, prior.remove=site lowered site purity "
        "from 0.88 to 0.47. No run has shown that it raises a score."
    ),
    "encoder": (
        "Alignment, uniformity, effective rank and the theorems' bounds were not checked against accuracy. The bound "
        "on the mean classifier's risk held for five crops, but rose where the risk fell, so it ranks nothing."
    ),
    "strength": (
        "Of five crops, the least sum of distances, in pixels and in features, picked the one that trained worst: "
        "43.6% against 49.0% for the best. Cutout and colour were not checked."
    ),
}


def known_for(folds: list[Record]) -> dict[str, str]:
    """Return what is known of the figures that these folds of a diagnosis hold."""
    kernels = [kernel for fold in folds for kernel in fold["kernels"]]
    topics = ["check"]
    if kernels:
        topics += ["purity", "epsilon"]
    if any(kernel["warnings"] for kernel in kernels):
        topics.append("warnings")
    if any(fold["encoder"] for fold in folds):
        topics.append("encoder")
    topics.append("strength")
    return {topic: KNOWN[topic] for topic in topics}
