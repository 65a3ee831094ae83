"""The tables of a report, by the names of their files."""

from collections.abc import Iterator

from medkdu.evaluation.model_ids import ModelId
from medkdu.evaluation.records import Results, Score
from medkdu.reports import findings
from medkdu.reports.content import Content
from medkdu.reports.findings import MARKS, OPERATING_NAMES
from medkdu.reports.manuscript.formats import Estimate, Table

Row = dict[str, object]


def all_tables(content: Content) -> dict[str, Table]:
    """Return those that have a row."""
    results = content.results
    leading = findings.describe(content.headline, results)
    tables = {
        "scores": _scores(results),
        "comparisons": Table(
            "Each model's score minus each baseline's, paired over subjects, and not corrected for their number.",
            list(_comparisons(results)),
        ),
        "permutation": Table(
            f"One-sided tests of {leading} against chance, by permuting whole subjects within each site and fold.",
            list(_permutation_tests(results)),
        ),
        "sites": Table("Each site's own score, and its weight in the mean.", list(_by_site(results))),
        "cohort": Table(
            "The cohort. Numbers are mean ± standard deviation, and uncertain labels count as missing.",
            list(_cohort(content)),
        ),
        "confounds": Table(
            "How well the site, pooled, or one covariate, held out, predicts each target by itself.",
            [dict(confound) for confound in results["confounds"]],
        ),
        "calibration": Table(f"Calibration of {leading}, over all held-out scans.", list(_calibration(results))),
        "operating-points": Table(
            f"Errors of {leading}, at thresholds that were chosen on its training scans. Each is a mean over sites, "
            "and predictive values hold only at this prevalence.",
            list(_operating_points(content)),
        ),
        "groups": Table(f"Scores of {leading}, by sex and age.", list(_groups(results))),
        "stack-weights": Table("Each member's share of the stack's weight.", list(_stack_weights(results))),
        "site-probes": Table("Balanced accuracy in naming the site from the features.", list(_site_probes(results))),
        "training": Table("What each encoder was trained on, and its kernel.", list(_fits(results))),
        "selection": Table(
            "The candidate that was chosen inside each fold.",
            [{"fold": fold, "candidate": name} for fold, name in results.get("choices", {}).items()],
        ),
        "brain-age": Table(
            "Each group's brain-age gap minus the controls', within sites and at equal age.", list(_brain_age(results))
        ),
        "expected": Table(
            "What the model's own study estimated.",
            [_named(score) | {"value": _estimate(score)} for score in results.get("expected", ())],
        ),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _named(score: Score) -> Row:
    return {"target": score["target"], "metric": score["metric"], "model": score["model"]}


def _estimate(score: Score) -> Estimate:
    return Estimate(score["value"], score["ci95"], score["metric"])


def _marks(score: Score) -> str:
    return "; ".join(MARKS[mark] for mark in score["marks"])


def _scores(results: Results) -> Table:
    rows = []
    for score in results["scores"]:
        over_sites = score.get("ci95_over_sites") or (None, None)
        more = {"over_sites_low": over_sites[0], "over_sites_high": over_sites[1], "sites": len(score["by_site"])}
        beside = {
            "site_mean": score.get("site_mean"),
            "fold_mean": score["fold_mean"],
            "fold_sd": score["fold_sd"],
            **{f"pooled_{name}": score.get("pooled", {}).get(name) for name in findings.POOLED_NAMES},
        }
        rows.append(_named(score) | {"value": _estimate(score), **more, **beside, "marks": _marks(score)})
    bases = dict.fromkeys(str(ModelId.parse(score["model"]).with_budget(1)) for score in results["scores"])
    kind, unprinted = "Held-out scores.", (*more, "fold_sd", "site_mean")
    if findings.within_sites(results):
        kind, unprinted = "Means of within-site scores.", (*more, "fold_sd")
        if findings.is_weighted(results):
            kind = "Weighted means of within-site scores. In the site mean, every site counts equally."
    if findings.is_weighted(results):
        kind += " Pooled scores are of all held-out scans together."
    return Table(f"{kind} {findings.glossary(bases, results)}", rows, unprinted)


def _permutation_tests(results: Results) -> Iterator[Row]:
    for target, details in results["details"].items():
        if "permutation" in details:
            yield {"target": target, **{key: details["permutation"][key] for key in ("metric", "permutations", "p")}}


def _comparisons(results: Results) -> Iterator[Row]:
    for each in results["comparisons"]:
        difference = Estimate(each["difference"], each["ci95"], each["metric"], signed=True)
        names = {"target": each["target"], "metric": each["metric"], "model": each["model"]}
        yield {**names, "baseline": each["baseline"], "difference": difference}


def _by_site(results: Results) -> Iterator[Row]:
    for score in results["scores"] if findings.within_sites(results) else ():
        for site, value in score["by_site"].items():
            estimate = Estimate(value, score["by_site_ci95"][site], score["metric"])
            weight = score.get("site_weights", {}).get(site)
            yield _named(score) | {"site": site, "value": estimate, "weight": weight, "marks": _marks(score)}


def _cohort(content: Content) -> Iterator[Row]:
    for row in content.cohort_rows:
        counts = {key: row[key] for key in ("site", "fold", "scans", "subjects")}
        yield counts | {f"{name} (column)" if name in counts else name: text for name, text in row["columns"].items()}


def _calibration(results: Results) -> Iterator[Row]:
    for target, details in results["details"].items():
        yield {"target": target, **{key: details["calibration"][key] for key in ("error", "bias", "brier")}}


def _operating_points(content: Content) -> Iterator[Row]:
    for target in content.held_out.targets:
        operating = content.operating_point(target) or {}
        for key, name in OPERATING_NAMES.items():
            if operating.get(key):
                own = operating[key]
                estimate = Estimate(own["value"], own["ci95"], "accuracy")
                yield {
                    "target": target.name,
                    "measure": name,
                    "value": estimate,
                    "scans": own["scans"],
                    "sites": own["sites"],
                }


def _groups(results: Results) -> Iterator[Row]:
    for target, details in results["details"].items():
        for group in details["groups"]:
            estimate = Estimate(group["value"], group["ci95"], group["metric"])
            names = {"target": target, "metric": group["metric"], "group": group["group"]}
            yield names | {"value": estimate, "scans": group["scans"], "sites": group["sites"]}


def _stack_weights(results: Results) -> Iterator[Row]:
    for target, folds in results.get("stack_weights", {}).items():
        for fold, shares in folds.items():
            for member, share in shares.items():
                yield {"target": target, "fold": fold, "member": member, "share": share}


def _site_probes(results: Results) -> Iterator[Row]:
    for probe in results["site_probes"]:
        yield {
            "model": findings.label(probe),
            **{key: probe[key] for key in ("linear", "nonlinear", "chance", "openbhb")},
        }


def _fits(results: Results) -> Iterator[Row]:
    for fit in results["provenance"].get("fits", ()):
        kernel = fit["kernel"] or {}
        if fit["scans"]:
            sizes = {"fit": fit["name"], "scans": fit["scans"], "sites": len(fit["sites"])}
            yield sizes | {"sigma": kernel.get("sigma"), "kept_share": kernel.get("share")}


def _brain_age(results: Results) -> Iterator[Row]:
    for group in results["brain_age"]["groups"] if "brain_age" in results else ():
        sizes = {"group": group["group"], "subjects": group["subjects"], "controls": group["controls"]}
        yield sizes | {"difference": Estimate(group["difference"], group["ci95"], "mae", signed=True)}
