"""Recall, false alarms and cost of the search for near-copies.

MEDKDU_TEST_DATA=DATA python benchmarks/copies.py DIR [CASE ...]

A case is a name in CASES, `growth` or `million`. Without any, all are run. Copies, the cache and a
picture of each case's flagged pairs are written into DIR.
"""

import io
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from nibabel.processing import resample_from_to, resample_to_output
from PIL import Image

from medkdu.commands.bench import peak_memory
from medkdu.data.cache import prepare
from medkdu.data.near_copies import Search, linked_groups, read_nuisance, search
from medkdu.data.scans import Scans
from medkdu.data.sketches import read_sketches, sketch
from medkdu.images.modalities import modality_named
from medkdu.images.xray.simulate import radiograph
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.schema import Config

# Name -> folder of the data, recipe, overrides, and the number of copies of each kind.
CASES = {
    "ixi-cpu": ("ixi", "ixi-cpu", {}, 20),
    "ixi-best": ("ixi", "ixi-best", {}, 20),
    "ixi-default": ("ixi", "ixi-cpu", {"image.shape": 128, "image.spacing": 1.5}, 20),
    "nih": ("nih", "nih-cpu", {}, 100),
    "guangzhou": ("guangzhou", "nih-cpu", {}, 100),
    "cifar10": ("cifar10", "cifar10-cpu", {}, 100),
}


def with_voxels(scan: nib.Nifti1Image, change: Callable[[np.ndarray], np.ndarray]) -> nib.Nifti1Image:
    return nib.Nifti1Image(change(scan.get_fdata(dtype=np.float32)), scan.affine)


def other_axes(scan: nib.Nifti1Image) -> nib.MGHImage:
    turned = scan.as_reoriented([[2, -1], [0, 1], [1, -1]])
    return nib.MGHImage(turned.get_fdata(dtype=np.float32), turned.affine)


def other_grid(scan: nib.Nifti1Image) -> nib.Nifti1Image:
    """Half a voxel off, with a wider margin on one side, so that the middle of the file moves."""
    affine = scan.affine @ nib.affines.from_matvec(np.eye(3), [-6.5, -3.5, -0.5])
    return resample_from_to(scan, (np.add(scan.shape, [7, 4, 1]), affine), order=1)


VOLUME_COPIES = {
    "scaled by 3.7": partial(with_voxels, change=lambda x: 3.7 * x),
    "scaled, plus a tenth of the maximum": partial(with_voxels, change=lambda x: 3.7 * (x + x.max() / 10)),
    "scaled, as int16": partial(with_voxels, change=lambda x: (1000 * x / x.max()).astype(np.int16)),
    "scaled, as uint8": partial(with_voxels, change=lambda x: (255 * x / x.max()).astype(np.uint8)),
    "gamma 0.7": partial(with_voxels, change=lambda x: x.clip(0) ** 0.7),
    "MGH, other axis order": other_axes,
    "2 mm, cubic": partial(resample_to_output, voxel_sizes=2, order=3),
    "3 mm, linear": partial(resample_to_output, voxel_sizes=3, order=1),
    "3 mm, nearest": partial(resample_to_output, voxel_sizes=3, order=0),
    "5 mm, linear": partial(resample_to_output, voxel_sizes=5, order=1),
    "shifted and padded grid": other_grid,
}


def jpeg(picture: Image.Image, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def resized(picture: Image.Image, factor: float) -> Image.Image:
    size = (round(picture.width * factor), round(picture.height * factor))
    return picture.resize(size, Image.Resampling.BICUBIC)


def cropped(picture: Image.Image, share: float) -> Image.Image:
    margin = round(picture.width * share)
    return picture.crop((margin, margin, picture.width - margin, picture.height - margin))


PICTURE_COPIES = {
    "scaled by 0.7, plus 30": lambda picture: picture.point(lambda value: 0.7 * value + 30),
    "gamma 0.7": lambda picture: picture.point(lambda value: 255 * (value / 255) ** 0.7),
    "JPEG 90": partial(jpeg, quality=90),
    "JPEG 75": partial(jpeg, quality=75),
    "JPEG 30": partial(jpeg, quality=30),
    "resized by 1.5": partial(resized, factor=1.5),
    "resized by 0.75": partial(resized, factor=0.75),
    "resized by 0.5": partial(resized, factor=0.5),
    "resized by 0.75, JPEG 75": lambda picture: jpeg(resized(picture, 0.75), 75),
    "cropped by 5% a side": partial(cropped, share=0.05),
}


def load_scans(config: Config, section: str) -> Scans:
    modality = modality_named(config.modality)
    return prepare(modality.load_cohort(section, config), modality, config)


def write_copy(modality: str, kind: str, source: tuple[Path, int], stem: Path) -> Path:
    if modality == "mri":
        scan = with_voxels(nib.load(source[0]), np.asarray)
        copy = VOLUME_COPIES[kind](scan)
        path = stem.with_suffix(".mgz" if isinstance(copy, nib.MGHImage) else ".nii.gz")
        nib.save(copy, path)
        return path
    pixels = np.rint(255 * modality_named(modality).read(*source)).astype(np.uint8)
    picture = Image.fromarray(pixels.transpose(1, 2, 0).squeeze())
    path = stem.with_suffix(".png")
    PICTURE_COPIES[kind](picture).save(path)
    return path


def write_copies(folder: Path, modality: str, scans: Scans, each: int) -> None:
    """Write `each` copies of every kind, all of different scans, and a table that names their originals."""
    folder.mkdir(parents=True, exist_ok=True)
    kinds = np.repeat(list(VOLUME_COPIES if modality == "mri" else PICTURE_COPIES), each)
    originals = np.random.default_rng(0).choice(len(scans), len(kinds), replace=False)
    rows = []
    for kind, original, source in zip(kinds, originals, scans.cohort.sources(originals), strict=True):
        name = f"copy{len(rows):04d}"
        path = write_copy(modality, kind, source, folder / name)
        rows.append({"participant_id": name, "path": path.name, "kind": kind, "original": original})
    pd.DataFrame(rows).to_csv(folder / "participants.tsv", sep="\t", index=False)


def load_case(name: str, home: Path) -> tuple[Scans, Scans]:
    """Return a real cohort and its copies, both as the recipe prepares them."""
    folder, recipe, overrides, each = CASES[name]
    copies = home / "copies" / folder
    places = {
        "data.root": Path(os.environ["MEDKDU_TEST_DATA"], folder),
        "pretrain_data.root": copies,
        "cache": home / "cache",
    }
    config = load_recipe(recipe, overrides | places)
    scans = load_scans(config, "data")
    if not (copies / "participants.tsv").exists():
        write_copies(copies, config.modality, scans, each)
    return scans, load_scans(config, "pretrain_data")


def distinct_pairs(pairs: np.ndarray) -> np.ndarray:
    return np.unique(np.sort(pairs), axis=0)


def draw_pairs(scans: Scans, pairs: np.ndarray, path: Path) -> None:
    """Save the pairs side by side, four to a row. A volume is shown by a middle slice."""
    sheet = Image.new("RGB", (4 * 270, -(-len(pairs) // 4) * 135), "white")
    for number, pair in enumerate(pairs):
        for side, image in enumerate(scans.stored(pair).float().numpy()):
            plane = image[..., image.shape[-1] // 2] if image.ndim == 4 else image
            pixels = (255 * (plane - plane.min()) / np.ptp(plane)).astype(np.uint8)
            picture = Image.fromarray(pixels.transpose(1, 2, 0).squeeze()).resize((128, 128))
            sheet.paste(picture, (number % 4 * 270 + side * 130, number // 4 * 135))
    sheet.save(path)


def measure_small_cohorts(
    originals: np.ndarray, copies: np.ndarray, sources: np.ndarray, find: Callable[[np.ndarray], Search]
) -> None:
    """Draw 1,000 cohorts of each size, and search each as it is and with a copy in place of one scan."""
    random = np.random.default_rng(0)
    for size in (4, 12):
        alarms = 0
        found = 0
        for copy in random.integers(len(copies), size=1000):
            others = random.choice(np.delete(np.arange(len(originals)), sources[copy]), size - 1, replace=False)
            cohort = originals[[sources[copy], *others]]
            alarms += len(find(cohort).pairs) > 0
            cohort[1] = copies[copy]
            found += [0, 1] in distinct_pairs(find(cohort).pairs).tolist()
        print(f"  cohorts of {size}: {alarms} of 1000 with a false alarm, {found} of 1000 copies found")


def measure_case(name: str, home: Path) -> None:
    scans, copies = load_case(name, home)
    vectors = read_sketches([scans, copies], np.arange(len(scans) + len(copies)))
    originals = vectors[: len(scans)]
    find = partial(search, shape=scans.shape, nuisance=read_nuisance(scans))

    started = time.process_time()
    for row in range(100):
        sketch(scans.stored([row])[0].numpy())
    sketch_ms = 10 * (time.process_time() - started)

    by_content = np.argsort(scans.digests)  # the order that the audit searches in
    flagged = distinct_pairs(by_content[find(originals[by_content]).pairs])
    print(f"{name}: {len(scans)} scans, {sketch_ms:.1f} ms a sketch, {len(flagged)} pair(s) flagged")
    if len(flagged):
        draw_pairs(scans, flagged, home / f"{name}-flagged.png")

    groups = linked_groups(find(vectors).pairs, len(vectors))
    table = copies.cohort.cells
    sources = table["original"].to_numpy(int)
    found = pd.Series(groups[len(scans) :] == groups[sources])
    for kind, own in found.groupby(table["kind"], sort=False):
        print(f"  {kind}: {own.sum()} of {len(own)}")
    kept = found.to_numpy()  # small cohorts are tried on the copies that the whole cohort shows
    measure_small_cohorts(originals, vectors[len(scans) :][kept], sources[kept], find)


def measure_search(title: str, vectors: np.ndarray, planted: int, shape: tuple) -> None:
    """The first `planted` rows are copies of the next `planted`."""
    started = time.process_time()
    result = search(vectors, shape)
    seconds = time.process_time() - started
    groups = linked_groups(result.pairs, len(vectors))
    found = (groups[:planted] == groups[planted : 2 * planted]).sum()
    others = len(vectors) - len(np.unique(groups)) - found
    share = result.compared / (len(vectors) * (len(vectors) - 1) / 2)
    print(
        f"{len(vectors)} {title}: {result.compared:,} pairs compared ({share:.2%} of all), {seconds:.1f} s of CPU, "
        f"{found} of {planted} copies found, {others} other link(s)",
        flush=True,
    )


def measure_growth() -> None:
    """Simulated radiographs, which are far more alike than real ones, with JPEG copies of 500."""
    random = np.random.default_rng(0)
    vectors = np.empty((224_000, 256), np.float16)
    for row in range(500, len(vectors)):
        pixels = radiograph(random, random.random(5) < 0.3, 48)
        vectors[row] = sketch(pixels[None])
        if row < 1000:
            vectors[row - 500] = sketch(np.asarray(jpeg(Image.fromarray(pixels), 90))[None])
    for count in (3_500, 14_000, 56_000, 224_000):
        measure_search("simulated radiographs", vectors[:count], 500, (1, 48, 48))


def measure_million() -> None:
    """Random sketches, with copies of 1,000 that correlate with them at 0.97."""
    random = np.random.default_rng(0)
    vectors = np.empty((1_300_000, 256), np.float16)
    for chunk in np.split(vectors, 130):
        chunk[:] = random.standard_normal(chunk.shape, np.float32) / 16
    vectors[:1000] = 0.97 * vectors[1000:2000] + np.sqrt(1 - 0.97**2) * vectors[:1000]
    measure_search("random sketches", vectors, 1000, (3, 224, 224))
    print(f"  peak memory {peak_memory(torch.device('cpu')):.2f} GiB")


if __name__ == "__main__":
    for case in sys.argv[2:] or [*CASES, "growth", "million"]:
        if case == "growth":
            measure_growth()
        elif case == "million":
            measure_million()
        else:
            measure_case(case, Path(sys.argv[1]).resolve())
