"""Opens a saved model that predicts: its probes, and every network or layer that gives them their inputs."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.data.channels import Files
from medkdu.data.preprocessing import Prepared, Scan
from medkdu.data.scans import BlockMeans
from medkdu.data.seen import SeenHashes
from medkdu.errors import InputError
from medkdu.evaluation.model_ids import PRIOR, RAW, REGIONS
from medkdu.images.mri.regional_volumes import Atlas, regional_features
from medkdu.model.encoder import Encoder, folder_of_model
from medkdu.model.history import history_of_model
from medkdu.model.info import ModelInfo, does_not_fit, read_info, require_trust
from medkdu.model.predictor import ENCODER, Predictor, head_of
from medkdu.networks.encoders import empty_network
from medkdu.networks.heads import Head, Scorer
from medkdu.priors import PRIORS
from medkdu.recipe.schema import Config
from medkdu.training.checkpoints import load_weights

# The model `raw` takes a picture as at most so many block means.
MOST_PIXELS = 1024
ATLAS = "atlas.nii.gz"


class Projection(nn.Module):
    """A volume's difference from `mean`, along a few `directions` (count, C, X, Y, Z)."""

    mean: Tensor
    directions: Tensor

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("directions", torch.zeros(count, *shape))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean).flatten(1) @ self.directions.flatten(1).T


def reader_file(folder: Path, name: str) -> Path:
    return folder / f"input-{name}.safetensors"


@dataclass(frozen=True)
class SavedModel(Encoder):
    """An encoder with probes. `further` has a module for each other input that comes from the prepared image."""

    info: ModelInfo
    predictor: Predictor
    further: dict[str, nn.Module]

    @property
    def readers(self) -> dict[str, nn.Module]:
        return {ENCODER: self.network, **self.further}

    @cached_property
    def seen_by_outputs(self) -> SeenHashes:
        return self.seen

    @property
    def has_regions(self) -> bool:
        return str(REGIONS) in self.predictor.inputs

    @cached_property
    def _atlas(self) -> Atlas:
        return Atlas(self.folder / ATLAS)

    @cached_property
    def region_names(self) -> list[str]:
        """The name of each of the regional volumes. With several channels, it begins with the channel's."""
        names, channels = self._atlas.names(), self.config.image.prepared_channels
        return [f"{channel}: {name}" for channel in channels for name in names] if channels[1:] else names

    def regional_volumes(self, measures: np.ndarray) -> np.ndarray:
        """Put `Atlas.volumes` of some scans in the units that the model was trained on."""
        return regional_features(measures.astype(np.float32), self.info.regions_are_volumes)

    def preprocess(self, scan: Scan, path: Files, item: int) -> Prepared:
        if not self.has_regions:
            return super().preprocess(scan, path, item)
        # The regions go through the same slow steps, and find them in this cache.
        with tempfile.TemporaryDirectory() as cache:
            prepared = super().preprocess(replace(scan, cache=Path(cache)), path, item)
            measures = self._atlas.volumes(path, item, self.config.data, self.config.image, Path(cache))
        return replace(prepared, regions=self.regional_volumes(measures[None])[0])

    def scorer(self, targets: Iterable[str]) -> Scorer | None:
        """Return the part of the model that looks at the prepared image, if any does."""
        probes = [self.predictor.probes[target] for target in targets]
        parts = []
        for name, reader in self.readers.items():
            if name in self.predictor.inputs:
                parts.append((reader, [head_of(own[name]) for own in probes]))
        return Scorer(parts).eval() if parts else None


@dataclass(frozen=True)
class TableModel:
    """The model of a study that had no images."""

    folder: Path
    info: ModelInfo
    config: Config
    predictor: Predictor
    seen: SeenHashes


Model = SavedModel | TableModel


def load_model(path: str | Path, trust_code: bool = False) -> Model:
    """Open a model that predicts, given its folder or the run that holds it."""
    model = load_model_or_encoder(path, trust_code)
    if not isinstance(model, Model):
        raise InputError(
            f"{model.folder}: this encoder was pretrained without targets, so it predicts nothing. Use medkdu "
            f"features, or fit probes on it with medkdu run RECIPE model.weights={model.folder} train.epochs=0."
        )
    return model


def load_model_or_encoder(path: str | Path, trust_code: bool = False) -> Model | Encoder:
    """Open a model that predicts, or else the encoder of a pretraining without targets."""
    folder = folder_of_model(path)
    info = read_info(folder) if (folder / "model.json").is_file() else None
    if not isinstance(info, ModelInfo):
        return Encoder.load(folder, trust_code)
    config = info.recipe(folder)
    try:
        if not config.traits.has_images:
            return TableModel(folder, info, config, Predictor.load(folder, info, trust_code), history_of_model(folder))
        encoder = Encoder.load(folder, trust_code)
        predictor = Predictor.load(folder, info, trust_code)
        further = _further_readers(folder, info, config, predictor, trust_code)
    except (KeyError, TypeError, RuntimeError) as error:
        raise does_not_fit(folder, error) from error
    return SavedModel(folder, info, config, encoder.modality, encoder.network, encoder.reference, predictor, further)


def _further_readers(
    folder: Path, info: ModelInfo, config: Config, predictor: Predictor, trust_code: bool
) -> dict[str, nn.Module]:
    """Return a module for each input, other than the encoder's features, that comes from the prepared image."""
    readers: dict[str, nn.Module] = {}
    for name, network in (info.networks or {}).items():
        own = replace(info, encoder=network["encoder"]).recipe(folder)
        require_trust(folder, "network", own.model.encoder, trust_code)
        readers[name] = empty_network(own, network["vae"])
    if described := info.prior_network:
        prior = PRIORS[described["kind"]].empty_network(config, described["settings"])
        is_scaled = "scaling" in described
        readers[str(PRIOR)] = nn.Sequential(prior, Head.empty(*described["scaling"])) if is_scaled else prior
    if str(RAW) in predictor.inputs and config.traits.is_volume:
        count = len(next(iter(predictor.probes.values()))[str(RAW)].mean)
        readers[str(RAW)] = Projection(count, config.input_shape)
    for name, module in readers.items():
        load_weights(reader_file(folder, name), module)
    if str(RAW) in predictor.inputs and not config.traits.is_volume:
        readers[str(RAW)] = BlockMeans(MOST_PIXELS, config.colours)
    return {name: module.eval() for name, module in readers.items()}
