"""A folder with no table is a cohort, as long as no target is asked for."""

import layouts
import numpy as np
import pytest
from PIL import Image
from support import save, small, tiny

from medkdu.data.cache import prepare
from medkdu.errors import InputError
from medkdu.images.modalities import modality_named


def load(config):
    modality = modality_named(config.modality)
    return prepare(modality.load_cohort("data", config), modality, config)


def write_volumes(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        save(root / name, np.random.default_rng(seed).random((8, 8, 8), np.float32))


def test_scans_are_those_that_the_table_would_list(root):
    listed = load(tiny(root))
    (root / "participants.tsv").unlink()
    (root / "again").symlink_to(root / "scans")
    found = load(tiny(root, eval__targets=None))
    assert found.cohort.ids.tolist() == found.cohort.subjects.tolist() == listed.cohort.ids.tolist()
    assert found.digests.tolist() == listed.digests.tolist()
    assert set(found.cohort.sites) == {""}
    assert (listed.cohort.knows_people, found.cohort.knows_people) == (True, False)
    with pytest.raises(InputError, match="no table found"):
        load(tiny(root))


def test_bids_subjects_and_sessions_are_recognised(tmp_path):
    visits = [("sub-01", "ses-a"), ("sub-01", "ses-b"), ("sub-02", "ses-a")]
    names = [f"{sub}/{ses}/anat/{sub}_{ses}_{kind}.nii.gz" for sub, ses in visits for kind in ("T1w", "FLAIR")]
    write_volumes(tmp_path, *names)
    samples = load(tiny(tmp_path, eval__targets=None)).cohort.samples
    assert samples["id"].tolist() == [f"{sub}_{ses}_T1w" for sub, ses in visits]
    assert list(zip(samples["subject"], samples["session"], strict=True)) == visits


def test_names_that_repeat_give_way_to_paths(tmp_path):
    write_volumes(tmp_path, "anna/t1.nii", "ben/t1.nii")
    assert load(tiny(tmp_path, eval__targets=None)).cohort.subjects.tolist() == ["anna/t1.nii", "ben/t1.nii"]


def test_each_volume_of_a_stack_is_a_sample(tmp_path):
    np.save(tmp_path / "gm.npy", np.random.default_rng(0).random((3, 1, 8, 8, 8)))
    scans = load(tiny(tmp_path, eval__targets=None, data__orientation="LAS", data__voxel_mm=2))
    assert scans.cohort.ids.tolist() == ["gm-000000", "gm-000001", "gm-000002"]
    assert len(set(scans.digests)) == 3


@pytest.mark.parametrize("modality", ["xray", "natural"])
def test_loose_pictures(tmp_path, modality):
    with pytest.raises(InputError, match=r"nor any scans|no images were found"):
        load(tiny(**small(modality, tmp_path, eval__targets=None)))
    (tmp_path / "more").mkdir()
    (tmp_path / "notes.txt").write_text("not a picture")
    for name, pixels in zip(["a.png", "b.jpg", "more/c.png"], layouts.pictures(range(3), 16), strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    scans = load(tiny(**small(modality, tmp_path, eval__targets=None)))
    assert [path.name for path, _ in scans.cohort.sources()] == ["a.png", "b.jpg", "c.png"]
