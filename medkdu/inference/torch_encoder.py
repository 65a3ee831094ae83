"""A trained encoder as a plain PyTorch module, with its preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from monai.transforms import Transform
from nibabel.spatialimages import SpatialImage
from safetensors.torch import load_file
from scipy.ndimage import affine_transform
from torch import Tensor, nn

from medkdu.data.preprocessing import Channel, Prepared
from medkdu.errors import InputError
from medkdu.files import read_json
from medkdu.images import pictures
from medkdu.images.in_memory import as_planes, as_volume, parts_of, temporary_files
from medkdu.images.modalities import modality_named
from medkdu.images.mri import registration, volume_files
from medkdu.images.mri.resampling import resampled
from medkdu.images.mri.volume_files import HeaderDefaults, read_file
from medkdu.inference.features import open_encoder
from medkdu.model.encoder import Encoder
from medkdu.model.info import FILE, read_info, require_trust
from medkdu.networks.encoders import empty_network, encoder_of, feature_maps
from medkdu.networks.foreign import unwrapped
from medkdu.networks.layout import layout_of

_SUFFIXES = (*volume_files.SUFFIXES, *pictures.SUFFIXES)


def load_encoder(model: str | Path, trust_code: bool = False) -> "PretrainedEncoder":
    """Return a trained encoder as an `nn.Module`, on the CPU and in evaluation mode. All its weights can be trained.

    It takes a batch of prepared scans to the features that `Embedder` gives. Unlike that, it flags no scan.

    - `encoder.preprocess(scan)` gives one prepared scan, channels first, exactly as in training. It takes whatever
      `Embedder` takes, and can stand in a MONAI `Compose`. A dict with an "image" comes back as a dict, with any
      segmentation under "label" on the same grid.
    - `encoder.feature_maps(batch)` gives the last map at each resolution, finest first.

    Args:
        model: A finished run, a pretraining without targets, the model/ folder of either, or an export.
        trust_code: Import the encoder's code, if the folder names some.

    Example:
        >>> encoder = medkdu.load_encoder("runs/first")
        >>> batch = encoder.preprocess("new/scans/n000.nii.gz")[None]
        >>> features = encoder(batch)
        >>> maps = encoder.feature_maps(batch)
    """
    folder = Path(model).expanduser()
    is_an_export = (folder / FILE).is_file() and "onnx_inputs" in read_json(folder / FILE)
    encoder = _open_export(folder, trust_code) if is_an_export else open_encoder(folder, trust_code)
    return PretrainedEncoder(encoder.network, Preprocess(replace(encoder, network=nn.Identity(), reference={}))).eval()


def _open_export(folder: Path, trust_code: bool) -> Encoder:
    info = read_info(folder)
    config = info.recipe(folder)
    if not (folder / "encoder.safetensors").is_file():
        raise InputError(f"{folder}: it has no encoder. Either its study had no images, or that file was lost.")
    require_trust(folder, "network", config.model.encoder, trust_code)
    network = empty_network(config, info.vae)
    unwrapped(encoder_of(network)).load_state_dict(load_file(folder / "encoder.safetensors"))
    return Encoder(folder, info, config, modality_named(config.modality), network, {})


class PretrainedEncoder(nn.Module):
    """What `load_encoder` returns."""

    def __init__(self, network: nn.Module, preprocess: "Preprocess") -> None:
        super().__init__()
        self.network = network
        self.preprocess = preprocess

    def forward(self, batch: Tensor) -> Tensor:
        """Take prepared scans (n, C, ...) to features (n, width)."""
        return self.network(batch.as_subclass(Tensor))

    def feature_maps(self, batch: Tensor) -> list[Tensor]:
        """Return the last map (n, channels, ...) at each resolution, finest first."""
        batch, encoder = batch.as_subclass(Tensor), encoder_of(self.network)
        if layout_of(encoder).stages and not layout_of(encoder).foreign:
            return feature_maps(encoder, batch)
        if hasattr(unwrapped(encoder), "forward_intermediates"):  # timm's own way, which also serves its transformers
            maps = unwrapped(encoder).forward_intermediates(batch, intermediates_only=True)  # type: ignore[operator]
            return list({each.shape[2:]: each for each in maps}.values())
        return _observed_maps(encoder, batch)


def _observed_maps(encoder: nn.Module, batch: Tensor) -> list[Tensor]:
    """Run any network, and return for each resolution the last output of the outermost layer that has it."""
    found: dict[torch.Size, tuple[int, Tensor]] = {}

    def observer(depth: int) -> Any:
        def observe(module: nn.Module, inputs: object, output: object) -> None:
            if not isinstance(output, Tensor) or output.ndim != batch.ndim or output.shape[2:].numel() == 1:
                return
            # A map with its channels last is no smaller copy of the image.
            steps = np.divide(batch.shape[2:], output.shape[2:])
            if steps.max() < 2 * steps.min() and depth <= found.get(output.shape[2:], (depth,))[0]:
                found[output.shape[2:]] = depth, output

        return observe

    hooks = [module.register_forward_hook(observer(name.count("."))) for name, module in encoder.named_modules()]
    try:
        encoder(batch)
    finally:
        for hook in hooks:
            hook.remove()
    if len(found) < 2:
        raise InputError("This network has no maps at several resolutions. Read its layers through encoder.network.")
    return [found[sides][1] for sides in sorted(found, key=torch.Size.numel, reverse=True)]


@dataclass(frozen=True, eq=False)
class Preprocess(Transform):
    """Prepares one scan as in an encoder's training. As a `Transform`, its results are kept by MONAI's caches."""

    encoder: Encoder

    def __call__(self, scan: Any) -> Any:
        config = self.encoder.config
        with temporary_files(parts_of(scan, config.image.channels, "The scan"), config, "The scan") as files:
            prepared = self.encoder.prepare(files)
        image = self.encoder.inputs([prepared])[0]
        if type(scan) is not dict:
            return image
        sample = scan | {"image": image}
        label = scan.get("label")
        is_a_file = isinstance(label, Path) or (isinstance(label, str) and label.lower().endswith(_SUFFIXES))
        if is_a_file and not Path(str(label)).is_file():
            raise InputError(f"{label}: no such file. Check the label's path.")
        if is_a_file or isinstance(label, Mapping) or len(getattr(label, "shape", ())) >= 2:
            on_the_grid = self._volume_label if config.traits.is_volume else self._picture_label
            sample["label"] = torch.from_numpy(on_the_grid(label, prepared).astype(np.int64))[None]
        return sample

    def _volume_label(self, label: Any, prepared: Prepared) -> np.ndarray:
        """Resample a segmentation as its scan was. Each voxel takes the class that covers most of it."""
        assert prepared.affine is not None
        if isinstance(label, str | Path):
            values, affine = read_file(Path(label), HeaderDefaults())
        elif isinstance(volume := as_volume(label, "The label"), SpatialImage):
            values, affine = volume.get_fdata()[None], volume.affine
        else:
            raise InputError("The label has no affine. Give a file, or a MetaTensor with its scan's affine.")
        classes = _classes_of(values[0], axes=3)
        grid = self.encoder.config.image.shape, prepared.affine
        shares = []
        for each in classes:
            mask = Channel("The label", (values[0] == each).astype(np.float32), affine)
            shares.append(
                registration.to_template(mask, prepared.warp, grid) if prepared.warp else resampled(mask, grid)
            )
        return np.where(np.sum(shares, axis=0) > 0.5, classes[np.argmax(shares, axis=0)], 0)

    def _picture_label(self, label: Any, prepared: Prepared) -> np.ndarray:
        image = self.encoder.config.image
        values = as_planes(PIL.Image.open(label) if isinstance(label, str | Path) else label, "The label")
        _classes_of(values.squeeze(), axes=2)
        if prepared.own_grid is None or values.shape[1:] != prepared.own_grid[0]:
            raise InputError(f"The label has {values.shape[1:]} pixels. Give it the size of its picture.")
        resized = affine_transform(values[0], prepared.affine, output_shape=image.stored, order=0, mode="nearest")
        top, left = np.subtract(image.stored, image.shape) // 2
        return resized[top : top + image.shape[0], left : left + image.shape[1]]


def _classes_of(label: np.ndarray, axes: int) -> np.ndarray:
    classes = np.unique(label)
    if label.ndim != axes or (classes != np.rint(classes)).any():
        raise InputError("The label is no segmentation. Give one channel, with a whole number for each class.")
    return classes
