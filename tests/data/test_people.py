"""One person under two names, and one number in two people's paths."""

import pytest
from support import build_tiny, editing

from medkdu import InputError


def warned(study, *words):
    return any(all(word in warning for word in words) for warning in study.warnings)


def move_scans(root, name_of, ids):
    with editing(root) as table:
        table["participant_id"] = ids
        for name, path in zip(ids, table.pop("path"), strict=True):
            (root / name_of(name)).parent.mkdir(parents=True, exist_ok=True)
            (root / path).rename(root / name_of(name))


@pytest.mark.parametrize(
    ("layout", "stranger"),
    [
        ("020_S_{:04d}/T1.nii.gz", "011_S_0777/T1.nii.gz"),
        ("site_3/{:03d}.nii.gz", "site_11/777.nii.gz"),
        ("20/{}/t1.nii.gz", "11/1777/t1.nii.gz"),
        ("{}/scan_1.nii.gz", "777/scan_11.nii.gz"),
        ("sub-{}/anat/T1w_echo-1.nii.gz", "sub-777/anat/T1w_echo-11.nii.gz"),
    ],
)
def test_a_row_never_gets_a_scan_for_a_number_elsewhere_in_its_path(root, layout, stranger):
    ids = [*map(str, range(101, 136)), "11"]
    move_scans(root, lambda name: stranger if name == "11" else layout.format(int(name)), ids)
    with pytest.raises(InputError, match='row 37: "11" matches no file'):
        build_tiny(root)


@pytest.mark.parametrize("stranger", ["CON_11/t1.nii.gz", "PAT_11-2/t1.nii.gz"])
def test_a_folder_that_is_named_unlike_the_others_is_refused(root, stranger):
    ids = [*map(str, range(101, 136)), "11"]
    move_scans(root, lambda name: stranger if name == "11" else f"PAT_{name}/t1.nii.gz", ids)
    with pytest.raises(InputError, match=r"row 37: only .* is not named as PAT_1\d\d/t1"):
        build_tiny(root)


def test_person_1_is_not_the_1_in_t1(root):
    move_scans(root, lambda name: f"{name}/t1.nii.gz", [str(number) for number in range(1, 37)])
    assert len(build_tiny(root).data.cohort) == 36


def test_a_sites_numbered_men_are_not_one_person(root):
    with editing(root) as table:
        table.loc[:11, "participant_id"] = [f"S1_M{number:02d}" for number in range(12)]
    assert len(set(build_tiny(root).data.cohort.subjects)) == 36


def test_a_person_whose_number_is_a_site_prefix_gets_their_own_scan(root, clean_root):
    move_scans(root, lambda name: f"020_S_{int(name):04d}/T1.nii.gz", [str(number) for number in range(10, 46)])
    assert build_tiny(root).data.scans.digests.tolist() == build_tiny(clean_root).data.scans.digests.tolist()


def test_sites_whose_names_have_more_pieces_are_still_matched(root, clean_root):
    ids = [str(number) for number in range(10, 46)]
    move_scans(root, lambda name: f"{'UM_99' if name < '14' else 'Pitt'}_{name}/T1.nii.gz", ids)
    assert build_tiny(root).data.scans.digests.tolist() == build_tiny(clean_root).data.scans.digests.tolist()


@pytest.mark.parametrize(("first", "second"), [("_MR1", "_MR2"), ("_ses-1", "_ses-2"), ("", "_retest")])
def test_rescans_are_one_subject(root, first, second):
    with editing(root) as table:
        table["participant_id"] += first
        table.loc[1, ["participant_id", "sex"]] = [f"p000{second}", table.loc[0, "sex"]]
    study = build_tiny(root)
    assert len(set(study.data.cohort.subjects)) == 35
    assert warned(study, "differ only by a visit", f"p000{second}")
    assert len(set(build_tiny(root, data__columns__subject="participant_id").data.cohort.subjects)) == 35
    assert len(set(build_tiny(root, data__columns__family="none").data.cohort.subjects)) == 36


def test_a_clean_table_gets_no_such_warning(clean_root):
    assert not any(warned(build_tiny(clean_root), words) for words in ("one fold", "one hospital"))
