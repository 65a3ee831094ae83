"""Opens the model of a finished run: its probes, and all that gives them their inputs."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import nn

from medkdu.data.channels import Files
from medkdu.data.preprocessing import Modality, Prepared, Scan
from medkdu.data.seen import SeenHashes
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.evaluation.model_ids import RAW, REGIONS
from medkdu.files import read_json
from medkdu.images.modalities import modality_named
from medkdu.images.mri.regional_volumes import Atlas, regional_features
from medkdu.networks.heads import Scorer
from medkdu.recipe.schema import Config
from medkdu.study.encoder import Encoder, does_not_fit, require_trust, stored_recipe
from medkdu.study.history import history_of_model
from medkdu.study.networks import empty_network
from medkdu.study.predictor import ENCODER, Predictor
from medkdu.study.probing import head_of
from medkdu.study.raw import BlockMeans, Projection
from medkdu.training.checkpoints import load_weights

ATLAS = "atlas.nii.gz"


def reader_file(folder: Path, name: str) -> Path:
    return folder / f"input-{name}.safetensors"


class _WithTargets:
    folder: Path
    about: dict[str, Any]

    @property
    def targets(self) -> list[str]:
        return list(self.about["targets"])

    def classes(self, target: str) -> list[str]:
        return self.about["targets"][target]["classes"]

    def choose_targets(self, name: str | None) -> list[str]:
        chosen = [target for target in self.targets if name is None or target.casefold() == name.casefold()]
        if not chosen:
            raise InputError(
                f'{self.folder}: it has no target "{name}".{did_you_mean(str(name), self.targets)} '
                f"Choose from: {listing(self.targets, 30)}."
            )
        return chosen


@dataclass(frozen=True)
class SavedModel(Encoder, _WithTargets):
    """An encoder with probes. `further` has a module for each other input that comes from the prepared image."""

    predictor: Predictor
    further: dict[str, nn.Module]

    @classmethod
    def _more_parts(cls, folder: Path, about: dict[str, Any], config: Config, trust_code: bool) -> dict[str, Any]:
        if "targets" not in about:
            raise InputError(
                f"{folder}: this encoder was pretrained without targets, so it predicts nothing. Use medkdu features, "
                f"or fit probes on it with medkdu run RECIPE model.weights={folder} train.epochs=0."
            )
        predictor = Predictor.load(folder, about, trust_code)
        further: dict[str, nn.Module] = {}
        for name, network in about.get("networks", {}).items():
            own = stored_recipe(folder, about | {"encoder": network["encoder"]})
            require_trust(folder, "network", own.model.encoder, trust_code)
            further[name] = empty_network(own, network["vae"])
        if str(RAW) in predictor.inputs and config.traits.is_volume:
            count = len(next(iter(predictor.probes.values()))[str(RAW)].mean)
            further[str(RAW)] = Projection(count, config.input_shape)
        for name, module in further.items():
            load_weights(reader_file(folder, name), module)
        if str(RAW) in predictor.inputs:
            further.setdefault(str(RAW), BlockMeans(config.colours))
        return {"predictor": predictor, "further": {name: module.eval() for name, module in further.items()}}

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

    def regional_volumes(self, measures: np.ndarray) -> np.ndarray:
        """Put `Atlas.volumes` of some scans in the units that the model was trained on."""
        return regional_features(measures.astype(np.float32), self.about["regions_are_volumes"])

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
class TableModel(_WithTargets):
    """The model of a study that had no images."""

    folder: Path
    about: dict[str, Any]
    config: Config
    modality: Modality
    predictor: Predictor
    seen: SeenHashes

    @classmethod
    def load(cls, folder: Path, about: dict[str, Any], config: Config, trust_code: bool) -> Self:
        try:
            predictor = Predictor.load(folder, about, trust_code)
            seen = history_of_model(folder)
        except (KeyError, TypeError) as error:
            raise does_not_fit(folder, error) from error
        return cls(folder, about, config, modality_named(config.modality), predictor, seen)


Model = SavedModel | TableModel


def load_model(path: str | Path, trust_code: bool = False) -> Model:
    """`path` is a model folder, or the run that holds one."""
    path = Path(path).expanduser()
    folder = path / "model" if (path / "model").is_dir() else path
    if (folder / "model.json").is_file():
        about = read_json(folder / "model.json")
        config = stored_recipe(folder, about)
        if not config.traits.has_images:
            return TableModel.load(folder, about, config, trust_code)
    return SavedModel.load(path, trust_code)
