"""Scans of one cohort that were processed differently are not scored on that difference."""

from dataclasses import replace

import heads
import numpy as np
import pytest
from support import build_tiny, save, table_of

from medkdu import InputError
from medkdu.cohort.processing import check_processed_alike
from medkdu.data.preprocessing import Facts
from medkdu.errors import ProblemsError


@pytest.fixture(scope="module")
def study(clean_root):
    return build_tiny(clean_root, eval__targets="diagnosis,age")


def refused(study, trait, values, **image):
    """Return how many rows are refused, when the scans have these values of a trait."""
    facts = np.fromiter((Facts(**{trait: value}) for value in values.tolist()), object)
    scans = replace(study.data.scans, facts=facts, image=study.data.scans.image.model_copy(update=image))
    try:
        check_processed_alike(scans, study.data.targets)
    except ProblemsError as error:
        return len({row for problem in error.problems for row in problem.rows})
    return 0


def test_heads_among_stripped_brains_are_refused_or_left_out(tmp_path):
    root = heads.write_brains(tmp_path, 12, sites=("north",), spacing=6.0)
    for number in (1, 3, 5):
        heads.write(root / f"s{number}.nii", seed=number, spacing=4.0)
    keys = {"eval__targets": "sex", "eval__protocol": "subjects", "eval__folds": 2, "prior__kind": "pca"}
    keys |= {"image__shape": 28, "image__spacing": 8}
    with pytest.raises(InputError, match=r"9 without a skull, 3 with a skull \(s1, s3, s5\).*allow_mixed_processing"):
        build_tiny(root, **keys)
    assert {facts.has_skull for facts in build_tiny(root, data__skip_bad=True, **keys).data.scans.facts} == {False}


def test_a_site_with_its_own_masks_passes_only_once_the_others_are_stripped_too(study):
    has_skull = study.data.cohort.sites != "alpha"
    assert refused(study, "has_skull", has_skull) == 12
    assert refused(study, "has_skull", has_skull, brain_mask=True) == 0
    has_skull[0] = True
    assert refused(study, "has_skull", has_skull, brain_mask=True) == 1


def test_tissue_maps_of_two_tools_are_refused(study):
    assert refused(study, "is_our_map", study.data.cohort.sites == "beta") == 12


def test_a_space_is_refused_only_where_it_tells_a_target_within_sites(study):
    diagnosis, age = (target.values for target in study.data.targets)
    assert refused(study, "in_template", diagnosis == 1) == 6 + 5 + 5
    assert refused(study, "in_template", age > 50) > 0
    assert refused(study, "in_template", study.data.cohort.sites == "beta") == 0
    random = np.random.default_rng(0)
    assert [refused(study, "in_template", random.random(36) < 0.3) for _ in range(10)] == [0] * 10
    assert refused(study, "voxel_mm", np.arange(36).astype(str)) == 0


def test_patients_with_other_voxels_than_their_sites_controls_are_refused(root):
    random = np.random.default_rng(0)
    for path in table_of(root).query("diagnosis == 'patient'")["path"]:
        save(root / path, random.normal(10, 1, (8, 8, 6)).astype(np.float32), np.diag([2.0, 2, 2.6, 1]))
    with pytest.raises(InputError, match=r"at beta differ: 7 with voxels of 2.0×2.0×2.0 mm.*predicts diagnosis"):
        build_tiny(root)
    allowed = build_tiny(root, data__allow_mixed_processing=True)
    assert any("The scores may come from that alone" in warning for warning in allowed.warnings)
