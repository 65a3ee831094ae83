"""Measures the recipe t1-raw on real heads.

python benchmarks/heads.py masks HEADS PREPARED    Dice of `medkdu prepare`'s masks with those in HEADS/masks
python benchmarks/heads.py turned FILE...          a head against itself turned, moved, shaded and rescaled
python benchmarks/heads.py cost FILE [--mm 1]      seconds and memory for one scan, on one core
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from nibabel.affines import from_matvec
from nibabel.processing import resample_to_output
from scipy.spatial.transform import Rotation

from medkdu.data.preprocessing import Prepared
from medkdu.images.mri.modality import MODALITY
from medkdu.recipe.loading import load_recipe

DEGREES = 30
SHIFT_MM = 150
LOG_SHADING = 0.35  # from the middle of the field of view to its edge
GAIN = 7.3
AXES = {"forward": np.array([-1.0, 0, 0]), "back": np.array([1.0, 0, 0]), "about a random axis": None}


def prepare(path: Path, recipe: str = "t1-raw") -> Prepared:
    config = load_recipe(recipe)
    return MODALITY.prepare(path, -1, config.data, config.image)


def masks(heads: Path, prepared: Path) -> None:
    scores = {}
    for row in pd.read_csv(prepared / "participants.tsv", sep="\t").itertuples():
        given = heads / "masks" / f"{row.participant_id}_mask.nii.gz"
        if given.exists():
            theirs, ours = (nib.load(path).get_fdata() > 0 for path in (given, prepared / row.mask))
            scores[row.participant_id] = 2 * (theirs & ours).sum() / (theirs.sum() + ours.sum())
    print(pd.Series(scores, name="Dice").describe().round(3).to_string())


def disturbed(head: nib.Nifti1Image, random: np.random.Generator, axis: np.ndarray | None) -> nib.Nifti1Image:
    """Turn the head among upright voxels, which also blurs it. Then move, shade and rescale it."""
    random_axis, direction, slope = (vector / np.linalg.norm(vector) for vector in random.normal(size=(3, 3)))
    axis = random_axis if axis is None else axis
    turn = from_matvec(Rotation.from_rotvec(DEGREES * axis, degrees=True).as_matrix(), SHIFT_MM * direction)
    moved = nib.Nifti1Image(head.get_fdata(dtype=np.float32), turn @ head.affine)
    upright = resample_to_output(moved, min(head.header.get_zooms()), order=1)
    places = np.moveaxis(np.indices(upright.shape, np.float32), 0, -1) / upright.shape * 2 - 1
    shading = np.exp(LOG_SHADING * places @ slope)
    return nib.Nifti1Image((GAIN * shading * upright.get_fdata()).astype(np.float32), upright.affine)


def turned(files: list[Path]) -> None:
    random = np.random.default_rng(0)
    for path in files:
        first = prepare(path).image
        brain = first.sum(0) > 0.1
        for name, axis in AXES.items():
            with tempfile.TemporaryDirectory() as folder:
                nib.save(disturbed(nib.load(path), random, axis), Path(folder, "turned.nii"))
                second = prepare(Path(folder, "turned.nii")).image
            whole = np.corrcoef(first.ravel(), second.ravel())[0, 1]
            inside = np.corrcoef(first[:, brain].ravel(), second[:, brain].ravel())[0, 1]
            print(f"{path.name}, {name}: r = {whole:.3f}, and {inside:.3f} within the brain", flush=True)


def cost(path: Path, recipe: str, voxel_mm: float | None) -> None:
    """The first scan also loads the networks and the template, so the second is what a cohort's scans take."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        if voxel_mm:
            head = nib.load(path)
            path = Path(folder, "finer.nii.gz")
            nib.save(resample_to_output(head, voxel_mm, order=1), path)
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            prepare(path, recipe)
            seconds.append(time.perf_counter() - start)
        shape = nib.load(path).shape
    gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{shape}: {seconds[1]:.1f} s ({seconds[0]:.1f} s for a process's first), {gibibytes:.2f} GiB at the peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["masks", "turned", "cost"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--recipe", default="t1-raw", help="for cost")
    parser.add_argument("--mm", type=float, help="for cost: interpolate the scan to this voxel size first")
    arguments = parser.parse_args()
    if arguments.measure == "masks":
        masks(*arguments.paths)
    elif arguments.measure == "turned":
        turned(arguments.paths)
    else:
        cost(arguments.paths[0], arguments.recipe, arguments.mm)
