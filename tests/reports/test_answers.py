"""The short answer says what the scores show, and no more."""

import pytest

from medkdu.reports.answers import actions, answers
from medkdu.upgrade import Rules


def results_of(differences, metric="auc", value=0.8, ci95=(0.7, 0.9), target="diagnosis", **changes):
    """`differences` has, for each baseline, the interval of the method's score minus that baseline's."""
    about = {"target": target, "metric": metric}
    scores = [about | {"model": model, "value": value, "ci95": ci95, "marks": []} for model in ("kdu", *differences)]
    comparisons = [
        about | {"model": "kdu", "baseline": baseline, "difference": sum(limits or [0]) / 2, "ci95": limits}
        for baseline, limits in differences.items()
    ]
    start = {"gaps": []} if "initial" in differences else None
    return {
        "method": "kdu",
        "method_label": "the encoder",
        "headline": "kdu",
        "modality": "mri",
        "protocol": "sites",
        "simulated": False,
        "targets": {target: {}},
        "scores": scores,
        "comparisons": comparisons,
        "provenance": {"fits": [{"scans": 40}], "start": start, "winners": {}},
        "confounds": [],
        "rules": Rules(),
        "alerts": [],
        "warnings": [],
        "skipped": {},
        "shared_sites": [],
    } | changes


ABOVE, BELOW = (0.02, 0.1), (-0.1, -0.02)


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ({"random": ABOVE, "raw": ABOVE}, "Pretraining helped here."),
        ({"random": (-0.02, 0.1)}, "Pretraining did not clearly help here."),
        ({"random": (-0.1, 0.02)}, "Pretraining did not help here."),
        ({"random": BELOW}, "Pretraining did not help here: it made the encoder worse."),
        ({"random": ABOVE, "initial": BELOW}, "Pretraining did not help here: it made the encoder worse."),
        ({"random": ABOVE, "raw": BELOW}, "Pretraining improved the encoder, but it still trails a linear model"),
        ({"random": ABOVE, "raw": ABOVE, "prior": (-0.1, 0.2)}, "Pretraining improved the encoder, but not clearly"),
        ({"random": None}, "There are too few people to tell whether pretraining helped."),
        ({"raw": ABOVE}, "The saved model predicts diagnosis at a new hospital with an AUC of 0.80"),
    ],
)
def test_whether_pretraining_helped(differences, expected):
    assert answers(results_of(differences))["diagnosis"].startswith(expected)


def test_a_lower_error_is_a_gain_and_only_an_age_is_in_years():
    error = {"metric": "mae", "value": 5.79, "ci95": (5.31, 6.36)}
    assert answers(results_of({"random": BELOW}, target="age", **error))["age"] == (
        "Pretraining helped here. The saved model predicts age at a new hospital to within 5.8 years on average "
        "(95% interval 5.3 to 6.4)."
    )
    for name, is_in_years in {"age_months": False, "log_age": False, "Age at scan (y)": True}.items():
        assert ("years" in answers(results_of({}, target=name, **error))[name]) == is_in_years


def test_the_answer_carries_its_doubts():
    def answer(**changes):
        return answers(results_of({}, **changes))["diagnosis"]

    assert answer(ci95=(0.45, 0.9)).endswith("which is not clearly better than guessing.")
    assert answer(ci95=None).endswith("the people are too few for an interval.")
    assert answer(simulated=True).startswith("On simulated data")
    assert "hospital" not in answer(protocol="subjects") + answer(protocol="split")


def test_a_score_that_can_be_had_without_the_model_says_so():
    accuracy = results_of({"demographics": (-0.05, 0.05)}, metric="accuracy", value=0.9, ci95=(0.82, 0.95))
    assert answers(accuracy)["diagnosis"].endswith("82.0% to 95.0%), which is not clearly better than guessing.")
    by_age = results_of({"demographics": BELOW}, confounds=[{"target": "diagnosis", "by": "age"}])
    assert answers(by_age)["diagnosis"].endswith("which is worse than demographics alone.")


def test_a_saved_baseline_is_named_and_frozen_weights_are_held_against_random_ones():
    assert (
        "The saved model, a linear model on voxels, predicts" in answers(results_of({"raw": BELOW}), "raw")["diagnosis"]
    )
    frozen = results_of({"random": ABOVE}, method="initial", headline="initial")
    frozen["provenance"]["start"] = {"gaps": []}
    frozen["scores"][0]["model"] = frozen["comparisons"][0]["model"] = "initial"
    assert answers(frozen)["diagnosis"].startswith("Pretraining helped here.")


def test_the_answer_is_the_saved_models_unless_each_fold_chose_its_own():
    results = results_of({"kdu-finetuned": ABOVE})
    results["scores"][1]["value"] = 0.75
    assert "0.75" in answers(results, "kdu-finetuned")["diagnosis"]
    results["provenance"]["winners"] = {"0": "kdu"}
    assert "0.80" in answers(results, "kdu-finetuned")["diagnosis"]


def test_at_most_three_things_to_act_on_come_with_the_gravest_first():
    def alert(model, kind, target="diagnosis"):
        return {"model": model, "target": target, "sites": ["north"], "kinds": [kind], "text": f"It is {kind}."}

    assert actions(results_of({}, alerts=[alert("raw", "level")])) == []
    alerts = [alert("kdu", "level"), alert("kdu", "training", None)]
    results = results_of({}, alerts=alerts, warnings=["Mind this."], skipped={"unreadable": ["a", "b"]})
    first, second, third = actions(results)
    assert "It is training." in first
    assert "medkdu calibrate" in second
    assert "2 problems" in third
