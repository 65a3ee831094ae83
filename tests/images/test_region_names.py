"""An atlas's regions go by name, also after a model has saved it."""

import numpy as np
from nibabel.affines import apply_affine
from support import save

from medkdu.images.mri.regional_volumes import Atlas


def test_a_built_in_region_lies_where_its_name_says(tmp_path):
    atlas = Atlas(None)
    names = atlas.names()
    assert len(set(names)) == atlas.count
    for place, expected in [((-26, -22, -14), "left hippocampus"), ((38, -72, -30), "right cerebellum")]:
        voxel = apply_affine(np.linalg.inv(atlas.affine), place).round().astype(int)
        assert ["outside", *names][atlas.labels[tuple(voxel)]].startswith(expected)

    atlas.write(tmp_path / "atlas.nii.gz")
    assert Atlas(tmp_path / "atlas.nii.gz").names() == names
    (tmp_path / "atlas.tsv").unlink()  # as in a model that was saved without it
    assert Atlas(tmp_path / "atlas.nii.gz").names() == names


def test_an_own_atlas_keeps_its_numbers_and_takes_the_names_beside_it(tmp_path):
    path = save(tmp_path / "own_dseg.nii", np.int16([0, 17, 53, 1002]).repeat(16).reshape(4, 4, 4))
    assert Atlas(path).names() == ["label 17", "label 53", "label 1002"]

    (tmp_path / "own_dseg.tsv").write_text("index\tname\n53\tRight-Hippocampus\n17\tLeft-Hippocampus\n")
    Atlas(path).write(tmp_path / "atlas.nii.gz")
    assert Atlas(tmp_path / "atlas.nii.gz").names() == ["Left-Hippocampus", "Right-Hippocampus", "label 1002"]
