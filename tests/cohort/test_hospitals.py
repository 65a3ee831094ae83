"""Sites that may be one hospital are held out together."""

import numpy as np
import pandas as pd
import pytest
from support import write_cohort

from medkdu import InputError
from medkdu.cohort.hospitals import hospitals_of
from medkdu.commands.init.write import init
from medkdu.data.sites import SiteFile
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study


def study_of_sites(folder, sites, **keys):
    rows = [(f"p{row:03d}", sites[row % len(sites)], 20 + row, row * 7 % 11 + 0.5) for row in range(12 * len(sites))]
    pd.DataFrame(rows, columns=["participant_id", "site", "age", "size"]).to_csv(folder / "people.csv", index=False)
    return build_study(load_recipe("table", {"data.table": folder / "people.csv", "eval.targets": "age", **keys}))


@pytest.mark.parametrize(
    "names",
    [
        ("Mannheim", "Manheim", "Mannhiem"),
        ("Geneva", "Geneve"),
        ("UM_1", "UM_2"),
        ("NewYork_a", "NewYork_a_ADHD", "New York b"),
        ("Leiden_2180", "Leiden_2200"),
        ("Oslo", "Oslo 3T", "Oslo Prisma", "Oslo University Hospital"),
        ("KKI_32ch", "KKI_8ch"),
    ],
)
def test_names_of_one_hospital(names):
    hospitals = hospitals_of([*names, "Udine"], SiteFile())
    assert len({hospitals[name] for name in names}) == 1
    assert hospitals["Udine"] != hospitals[names[0]]


@pytest.mark.parametrize(
    "names",
    [
        ("site1", "site2"),
        ("ADNI_site_1", "ADNI_site_2"),
        ("Siemens Trio", "Siemens Prisma", "GE 1.5T", "GE 3T"),
        ("Centre A", "Centre B", "centrex", "centrey", "Klinik 1", "Klinik 2"),
        ("S01", "S02", "1", "1-12", "A", "B"),
        ("Hospital North", "Hospital South", "University of Oslo", "University of Ohio"),
        ("Newark", "NewYork", "New Haven", "Bern", "Berlin", "Bergen", "UM", "USM", "UCL", "UCLA"),
        ("NHS1", "NHS2", "NHS3", "NHS4"),
    ],
)
def test_names_of_different_hospitals(names):
    assert len(set(hospitals_of(names, SiteFile()).values())) == len(names)


@pytest.mark.parametrize("folds", [None, "site", 3])
def test_they_share_every_fold_and_keep_their_names(tmp_path, folds):
    study = study_of_sites(tmp_path, ["UM_1", "UM_2", "NYU", "KKI", "Yale"], **{"eval.folds": folds})
    assert study.data.design.groups["UM_1"] == study.data.design.groups["UM_2"]
    assert len(set(study.data.design.folds)) == (3 if folds == 3 else 4)
    split = study.data.split(study.data.design.groups["NYU"])
    for inner in split.inner() if folds != 3 else ():
        assert len(set(inner.held_out[np.char.startswith(split.sites, "UM")])) == 1
    assert sum("UM_1 = UM_2" in warning for warning in study.warnings) == 1


@pytest.mark.parametrize("text", ["separate: [um_2]", "sites: [UM_1, UM_2, NYU]\nfolds: {UM_1: 0, UM_2: 1, NYU: 2}"])
def test_a_site_file_parts_them(tmp_path, text):
    (tmp_path / "sites.yaml").write_text(text)
    study = study_of_sites(tmp_path, ["UM_1", "UM_2", "NYU"], **{"data.sites": str(tmp_path / "sites.yaml")})
    assert len(set(study.data.design.folds)) == 3
    assert not any("one hospital" in warning for warning in study.warnings)


def test_one_hospital_alone_cannot_be_left_out(tmp_path):
    with pytest.raises(InputError, match=r"may all be one hospital .*separate.*eval.protocol=subjects"):
        study_of_sites(tmp_path, ["UM_1", "UM_2"])


def test_the_site_file_of_init_does_not_part_them(tmp_path):
    root = write_cohort(tmp_path / "data", dict.fromkeys(["Mannheim", "Manheim", "Udine"], (4, 4)))
    init(root, None, tmp_path / "out")
    recipe, sites = tmp_path / "out/recipe.yaml", tmp_path / "out/sites.yaml"
    assert build_study(load_recipe(recipe, {})).data.design.groups == {"Manheim": 0, "Mannheim": 0, "Udine": 1}
    sites.write_text(sites.read_text().replace('# - "Manheim"', '- "Manheim"'))
    assert len(set(build_study(load_recipe(recipe, {})).data.design.folds)) == 3
