"""Puts a map on its scan and writes it with its warnings: a NIfTI for a volume, a PNG overlay for a picture."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import nibabel as nib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from medkdu.data.preprocessing import Prepared, Warp
from medkdu.errors import InputError
from medkdu.images.mri.steps import to_native_space
from medkdu.inference.new_scans import Source
from medkdu.model.saved import SavedModel
from medkdu.recipe.schema import Config

_LONGEST_SIDE = 1024
_RED = (255, 0, 0, 255)
_BLUE = (0, 0, 255, 255)
_MOST_OPAQUE = 160
_NARROWEST_CAPTION = 224
_CAPTION_COLOUR = "#ffd98a"
_FONT = Path(mpl.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
_DESCRIPTION_BYTES = 79


class VolumeWriter:
    """Writes maps on the voxels of one scan's own file, or of its first channel's."""

    def __init__(self, scan: Prepared) -> None:
        self.scan = scan

    def write(self, values: np.ndarray, warnings: Sequence[str], folder: Path, stem: str) -> str:
        """Return the file's name. Warnings go into the header's description, and in full into a comment extension."""
        placed = to_native_space(values, self.scan)
        if warnings:
            gist = "; ".join(warning.partition(":")[0] for warning in warnings)
            placed.header["descrip"] = textwrap.shorten(gist, _DESCRIPTION_BYTES).encode("ascii", "replace")
            placed.header.extensions.append(nib.nifti1.Nifti1Extension("comment", "\n".join(warnings).encode()))
        name = f"{stem}.nii.gz"
        nib.save(placed, folder / name)
        return name


class OverlayWriter:
    """Draws maps over one picture, as `backdrop` gives it."""

    def __init__(self, picture: np.ndarray, config: Config) -> None:
        self.picture = Image.fromarray(picture)
        # The encoder saw the middle of the cached image, which is the whole radiograph or the middle of a picture.
        self.scale = np.array(self.picture.size) / np.array(config.image.stored[::-1])
        if not config.traits.squeezed:
            self.scale[:] = self.scale.min()

    def write(self, values: np.ndarray, warnings: Sequence[str], folder: Path, stem: str) -> str:
        """Return the file's name. Red is positive and blue negative, scaled to the map's own peak."""
        width_and_height = np.array(values.shape[::-1])
        seen_size = np.rint(self.scale * width_and_height).clip(min=1).astype(int)
        peak = np.abs(values).max() or 1
        resized = Image.fromarray(values / peak).resize(tuple(seen_size), Image.Resampling.BILINEAR)
        relative = np.asarray(resized)
        # Only the opacity varies. A scale through white would put a haze on dark parts, which looks like tissue.
        colours = np.where(relative[..., None] > 0, _RED, _BLUE).astype(np.uint8)
        colours[..., 3] = _MOST_OPAQUE * np.abs(relative)
        layer = Image.fromarray(colours)

        overlay = self.picture.copy()
        corner = (np.array(overlay.size) - seen_size) // 2
        overlay.paste(layer, tuple(corner.tolist()), layer)
        if warnings:
            overlay = _captioned(overlay, warnings)
        name = f"{stem}.png"
        overlay.save(folder / name)
        return name


Writer = VolumeWriter | OverlayWriter


def backdrop(pixels: np.ndarray) -> np.ndarray:
    """Turn a (C, H, W) picture in 0..1 into the 8-bit (H, W, 3) one that maps are drawn over. A large one shrinks."""
    rgb = np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)
    picture = Image.fromarray((255 * rgb).astype(np.uint8))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return np.asarray(picture)


def _captioned(picture: Image.Image, warnings: Sequence[str]) -> Image.Image:
    """Add a band of text below the picture, so that nothing is covered and every pixel keeps its coordinates."""
    width = max(picture.width, _NARROWEST_CAPTION)
    font_size = max(11, width // 32)
    font = ImageFont.truetype(_FONT, font_size)
    margin = font_size // 2
    line_height = round(1.3 * font_size)
    lines = []
    for warning in warnings:
        lines += _wrapped(f"⚠ {warning}", font, width - 2 * margin)

    page = Image.new("RGB", (width, picture.height + len(lines) * line_height + 2 * margin), _CAPTION_COLOUR)
    page.paste(picture)
    draw = ImageDraw.Draw(page)
    for row, line in enumerate(lines):
        draw.text((margin, picture.height + margin + row * line_height), line, "black", font)
    return page


def _wrapped(text: str, font: ImageFont.FreeTypeFont, width: int) -> list[str]:
    """Break text into lines of at most `width` pixels."""
    for characters in range(len(text), 0, -1):
        lines = textwrap.wrap(text, characters)
        if all(font.getlength(line) <= width for line in lines):
            break
    return lines


class ScanStore:
    """Reads each scan once, and holds all that its maps need on disk, since the scans may be many."""

    def __init__(self, model: SavedModel, sources: Sequence[Source], folder: Path) -> None:
        self.model = model
        self.sources = sources
        self.folder = folder

    def prepare(self, position: int) -> Prepared:
        """Read, prepare and store one of the sources."""
        source = self.sources[position]
        if source.fault:
            raise InputError(source.fault)
        config = self.model.config
        scan = self.model.read(source.path, source.item)
        prepared = self.model.preprocess(scan, source.path, source.item)
        path = self.folder / f"{position}.npz"
        if config.traits.is_volume:
            assert prepared.affine is not None
            assert prepared.own_grid is not None
            own_shape, own_affine = prepared.own_grid
            arrays: dict[str, Any] = {"affine": prepared.affine, "own_shape": own_shape, "own_affine": own_affine}
            if prepared.warp:
                arrays["matrix"] = prepared.warp.matrix
                if prepared.warp.shifts is not None:
                    arrays["shifts"] = prepared.warp.shifts
            np.savez(path, image=prepared.image, **arrays)
        else:
            np.savez(path, image=prepared.image, backdrop=backdrop(scan.stacked()))
        return prepared

    def load(self, position: int) -> tuple[Prepared, Writer]:
        """Return a stored scan, and the writer of its maps."""
        config = self.model.config
        with np.load(self.folder / f"{position}.npz") as stored:
            if not config.traits.is_volume:
                return Prepared(stored["image"]), OverlayWriter(stored["backdrop"], config)
            own_grid = (tuple(stored["own_shape"].tolist()), stored["own_affine"])
            warp = Warp(stored["matrix"], stored.get("shifts")) if "matrix" in stored else None
            scan = Prepared(stored["image"], affine=stored["affine"], own_grid=own_grid, warp=warp)
            return scan, VolumeWriter(scan)
