"""Writes maps of where a scan's scores come from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from medkdu.config.schema import Train
from medkdu.console import progress
from medkdu.errors import InputError
from medkdu.files import atomic_folder, require_new, safe_name, write_csv, write_json
from medkdu.models.maps import grad_cam, occlusion
from medkdu.models.readout import is_plain
from medkdu.mri.prepare import in_own_space
from medkdu.study.saved import SavedModel
from medkdu.training.hardware import choose_hardware
from medkdu.use.sources import Source, find_sources, read_all, require_all

_LONGEST_SIDE = 1024


def explain(folder: Path, files: Sequence[str], out: Path, target: str | None, methods: Sequence[str]) -> str:
    require_new(out, folder=True)
    model = SavedModel.load(folder)
    if not is_plain(model.config.model) and "gradcam" in methods:
        if len(methods) == 1:
            raise InputError(f"{model.folder}: Grad-CAM cannot follow this model's read-out. Use --method occlusion.")
        methods = ["occlusion"]
    targets, sources, rows = model.choose_targets(target), find_sources(model, files), []
    readings = require_all(read_all(model, sources))
    with atomic_folder(out.absolute()) as scratch, progress("Explaining", len(sources)) as advance:
        for at, (source, reading) in enumerate(zip(sources, readings, strict=True), start=1):
            for name, toward, method, values in _maps(model, source, reading.features, targets, methods):
                stem = f"{at:03d}_{safe_name(source.path.name.partition('.')[0])}_{safe_name(name)}_{method}"
                rows.append([source.name, name, toward, method, _write(model, source, values, scratch, stem)])
            advance("")
        write_csv(scratch / "maps.csv", ["path", "target", "toward", "method", "map"], rows)
        write_json(scratch / "maps.json", {"model": str(model.folder), "simulated": model.about["simulated"]})
    return f"{len(rows)} map(s), listed in {out / 'maps.csv'}"


def _maps(
    model: SavedModel, source: Source, features: np.ndarray, targets: list[str], methods: Sequence[str]
) -> Iterator[tuple[str, str, str, np.ndarray]]:
    """Target, what a positive value speaks for, method and map. Of many classes, the predicted one is explained."""
    columns, toward, start = [], [], 0
    for name in targets:
        classes = model.classes(name)
        chosen = int(model.probes[name].predict(features[None])[0].argmax()) if len(classes) > 2 else 0
        columns.append(start + chosen)
        toward.append(classes[chosen if len(classes) > 2 else 1] if classes else "a higher value")
        start += len(classes) if len(classes) > 2 else 1
    hardware, scorer = choose_hardware(Train(precision="fp32")), model.scorer(targets)
    image = model.inputs([model.prepare(source.path, source.item)])[0].to(hardware.device)
    for method in methods:
        if method == "occlusion":
            hardware.place(scorer)
            template = torch.tensor(model.reference["template"]).to(hardware.device)
            maps = occlusion(scorer, image, template, overlap=0.5)[columns]
        else:  # on plain layers, which MONAI's hooks expect
            maps = grad_cam(SavedModel.load(model.folder).scorer(targets).to(hardware.device), image, columns)
        yield from zip(targets, toward, [method] * len(targets), maps, strict=True)


def _write(model: SavedModel, source: Source, values: np.ndarray, folder: Path, stem: str) -> str:
    config = model.config
    if model.modality.read is None:
        nib.save(in_own_space(values, source.path, source.item, config.data, config.image), folder / f"{stem}.nii.gz")
        return f"{stem}.nii.gz"
    pixels = model.modality.read(source.path, source.item)
    picture = Image.fromarray(
        (255 * np.broadcast_to(pixels, (3, *pixels.shape[1:]))).astype(np.uint8).transpose(1, 2, 0)
    )
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    # The encoder saw the middle of the cached image, which is the whole radiograph or the middle of a picture.
    size, stored = np.array(picture.size), np.array(config.image.stored[::-1])
    scale = size / stored if config.modality == "xray" else (size / stored).min()
    seen = np.maximum(1, np.rint(scale * np.array(values.shape[::-1]))).astype(int)
    unit = np.asarray(
        Image.fromarray(values / (np.abs(values).max() or 1)).resize(tuple(seen), Image.Resampling.BILINEAR)
    )
    colours = colormaps["bwr"]((unit + 1) / 2, bytes=True)
    colours[..., 3] = 160 * np.abs(unit)
    picture.paste(layer := Image.fromarray(colours), tuple(((size - seen) // 2).tolist()), layer)
    picture.save(folder / f"{stem}.png")
    return f"{stem}.png"
