"""Simulated T1-weighted heads: the MNI template's tissues, bent at random, inside a shell of bone and scalp."""

from functools import cache

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from medkdu.images.mri.template import template

# The share of the template's size, along each axis, that a simulated head has.
SIZE = 0.92


@cache
def _layers():
    maps = {kind: np.pad(template(kind, 2.0).values, 12) for kind in ("gm", "wm", "brain")}
    outside_mm = ndimage.distance_transform_edt(maps["brain"] < 0.5, 2.0)
    maps["csf"] = (maps["brain"] - maps["gm"] - maps["wm"]).clip(0)
    maps["scalp"] = ((outside_mm > 8) & (outside_mm <= 15)).astype(np.float32)
    maps["bone"] = ((outside_mm > 0) & (outside_mm <= 8)).astype(np.float32)
    return maps, template("gm", 2.0).affine @ from_matvec(np.eye(3), [-12] * 3)


def turn(degrees=(0, 0, 0), shift=(0, 0, 0)):
    return from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), shift)


def simulate(seed=0, skull=True, pose=None, spacing=3.0, size=SIZE, shading=0.0, greys=(0.2, 0.62, 1.0)):
    """Returns the image, and the true share of each layer. `pose` moves the head among upright voxels."""
    maps, template_affine = _layers()
    pose = np.eye(4) if pose is None else pose
    side = round(228 / spacing)
    affine = from_matvec(np.diag([-spacing, spacing, spacing]), pose[:3, 3] + np.array([114, -130, -110]))
    world = apply_affine(affine, np.moveaxis(np.indices((side,) * 3), 0, -1))
    points = apply_affine(np.linalg.inv(pose), world) / size
    random = np.random.default_rng(seed)
    for _ in range(6):
        wave = np.sin(points @ random.normal(0, 0.04, 3) + random.uniform(0, 6))
        points = points + wave[..., None] * random.normal(0, 1.0, 3)
    indices = np.moveaxis(apply_affine(np.linalg.inv(template_affine), points), -1, 0)
    truth = {name: ndimage.map_coordinates(values, indices, order=1) for name, values in maps.items()}

    voxels = sum(grey * truth[name] for grey, name in zip(greys, ("csf", "gm", "wm"), strict=True))
    voxels = voxels + 0.08 * truth["bone"] + 0.9 * truth["scalp"]
    voxels = np.abs(voxels + random.normal(0, 0.015, voxels.shape))
    voxels *= np.exp(shading * np.linspace(-1, 1, side))[None, :, None]
    if not skull:
        voxels *= truth["brain"] > 0.5
    return nib.Nifti1Image((500 * voxels).astype(np.float32), affine), truth


def write(path, **options):
    image, truth = simulate(**options)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return truth


def write_brains(root, count, sites=("north", "south"), **options):
    """Stripped brains, whose size goes with their sex."""
    rows = []
    for number in range(count):
        sex = "FM"[number // len(sites) % 2]
        size = {"F": 0.88, "M": 0.95}[sex]
        write(root / f"s{number}.nii", **{"seed": number, "skull": False, "spacing": 4.0, "size": size, **options})
        rows.append([f"s{number}", sites[number % len(sites)], sex, f"s{number}.nii"])
    pd.DataFrame(rows, columns=["participant_id", "site", "sex", "path"]).to_csv(
        root / "participants.tsv", sep="\t", index=False
    )
    return root


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())
