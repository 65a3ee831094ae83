"""Simulated grey-matter maps: the MNI template with individual anatomy, ageing, scanners and a disease."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage

from medkdu.console import progress
from medkdu.images.mri.template import template_at_1_mm

# Patients lose grey matter around both insulae.
EFFECT_CENTRES_MM = ((-38, 8, 0), (38, 8, 0))
EFFECT_RADIUS_MM = 16.0

# Site -> (controls, patients).
DEMO_STUDY = {"north": (42, 18), "east": (28, 28), "south": (14, 30), "west": (24, 16)}
DEMO_HEALTHY = dict.fromkeys(("lake", "hill", "port", "vale"), (64, 0))


@dataclass(frozen=True)
class Scanner:
    """What one site does to all its scans. `bias` is a smooth field on the simulator's grid."""

    gain: float
    contrast: float
    blur_mm: float
    noise: float
    bias: np.ndarray


class Simulator:
    """Draws scans on one grid. Sizes are in mm, so any grid shows the same kind of brain."""

    def __init__(self, shape: tuple[int, int, int], affine: np.ndarray) -> None:
        self.shape = shape
        self.affine = affine
        self.voxel_mm = float(voxel_sizes(affine).mean())
        template = template_at_1_mm("gm")
        self._template = ndimage.gaussian_filter(template.values, self.voxel_mm / 2.4)
        self._to_template = np.linalg.inv(template.affine)
        self._world = apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        distances = [np.linalg.norm(self._world - centre, axis=-1) for centre in EFFECT_CENTRES_MM]
        self.effect = np.exp(-0.5 * (np.min(distances, axis=0) / EFFECT_RADIUS_MM) ** 2)

    def _field(self, random: np.random.Generator, cells: int) -> np.ndarray:
        """Return smooth noise of unit variance that changes over 1/cells of the grid."""
        field = random.standard_normal((cells,) * 3)
        for side in self.shape:
            weights = np.exp(-2 * (np.linspace(0, cells - 1, side)[:, None] - np.arange(cells)) ** 2)
            field = np.tensordot(field, weights / np.linalg.norm(weights, axis=1, keepdims=True), (0, 1))
        return field

    def scanner(self, random: np.random.Generator) -> Scanner:
        gain, contrast, blur_mm, noise = random.uniform((0.8, 0.9, 0.5, 0.01), (1.25, 1.1, 2.0, 0.03))
        return Scanner(gain, contrast, blur_mm, noise, 1 + 0.02 * self._field(random, 3))

    def scan(self, random: np.random.Generator, person: Mapping[str, Any], scanner: Scanner) -> np.ndarray:
        """Draw one person's map, from their sex, age and diagnosis."""
        size = (1.01 if person["sex"] == "M" else 0.99) + 0.008 * random.standard_normal()
        warp = 0.7 * np.stack([self._field(random, 6) for _ in range(3)], axis=-1)
        points = apply_affine(self._to_template, self._world / size + warp)
        grey = ndimage.map_coordinates(self._template, np.moveaxis(points, -1, 0), order=1)
        grey = grey * (1 + 0.035 * self._field(random, 9))

        decades = (person["age"] + 5 * random.standard_normal() - 45) / 10
        frontal = 1 / (1 + np.exp(-self._world[..., 1] / 15))
        grey *= 1 - decades * (0.01 + 0.04 * frontal)
        if person["diagnosis"] != "control":
            grey *= 1 - np.clip(random.normal(0.3, 0.17), 0, 0.8) * self.effect

        grey = ndimage.gaussian_filter(grey.clip(0) ** scanner.contrast, scanner.blur_mm / self.voxel_mm)
        grey += scanner.noise * random.standard_normal(self.shape) * (grey > 0.02)
        return (scanner.gain * scanner.bias * grey).clip(0).astype(np.float32)


def people(random: np.random.Generator, sites: Mapping[str, tuple[int, int]], prefix: str) -> pd.DataFrame:
    """Draw a participants table. Sites differ in age, and the diagnosis is unrelated to age and sex."""
    rows: list[tuple[object, ...]] = []
    for site, (controls, patients) in sites.items():
        typical = random.uniform(38, 52)
        for diagnosis in random.permutation(["control"] * controls + ["patient"] * patients):
            age = round(float(np.clip(random.normal(typical, 13), 18, 85)), 1)
            rows.append((f"sub-{prefix}{len(rows) + 1:03d}", site, diagnosis, age, random.choice(["F", "M"]), "yes"))
    return pd.DataFrame(rows, columns=["participant_id", "site", "diagnosis", "age", "sex", "simulated"])


def write_demo(folder: Path) -> None:
    """Write `study/` and `healthy/`, each NIfTI files and a table, and `effect.nii.gz`, where the disease is."""
    random = np.random.default_rng(0)
    simulator = Simulator((37, 44, 37), from_matvec(np.diag([-5.0, 5, 5]), [90, -126, -82]))
    for name, sites in (("study", DEMO_STUDY), ("healthy", DEMO_HEALTHY)):
        table = people(random, sites, name[0].upper())
        table["path"] = "scans/" + table["participant_id"] + "_gm.nii.gz"
        scanners = {site: simulator.scanner(random) for site in sites}
        (folder / name / "scans").mkdir(parents=True)
        with progress(f"Simulating {len(table)} scans ({name})", len(table)) as advance:
            for person in table.to_dict("records"):
                grey = simulator.scan(random, person, scanners[person["site"]])
                nib.save(nib.Nifti1Image(grey, simulator.affine), folder / name / person["path"])
                advance("")
        table.to_csv(folder / name / "participants.tsv", sep="\t", index=False)
    nib.save(nib.Nifti1Image(simulator.effect.astype(np.float32), simulator.affine), folder / "effect.nii.gz")
