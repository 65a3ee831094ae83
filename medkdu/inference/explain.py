"""Writes maps of where a scan's scores come from, and what each region and column of a table adds to them."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from medkdu.console import progress
from medkdu.data.channels import each_file
from medkdu.data.preprocessing import Prepared, read_each
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.evaluation.model_ids import REGIONS
from medkdu.evaluation.probes import Probe
from medkdu.files import atomic_folder, require_new, safe_name, write_csv, write_json
from medkdu.inference import card
from medkdu.inference.encoding import (
    Reading,
    encode_all,
    flag_summary,
    for_probes,
    read_for,
    require_all,
    stacked_inputs,
)
from medkdu.inference.map_files import ScanStore, Writer
from medkdu.inference.new_scans import Source, find_sources
from medkdu.inference.table_inputs import given_columns
from medkdu.model.saved import Model, SavedModel, load_model
from medkdu.networks.heads import Scorer
from medkdu.networks.saliency import grad_cam, occlusion, occlusion_passes, supports_grad_cam
from medkdu.recipe.training_keys import Train
from medkdu.training.hardware import choose_hardware

METHODS = ("occlusion", "gradcam")

_FAINTEST_LOG_ODDS = 0.01
_ROUNDING = 1e-4  # of the score: float32's error, added up over a volume's boxes

EMPTY = "empty map: no region was found to move the score"
UNDEFINED = "empty map: the model's score is not a number"
FAINT = f"faint map: all regions together move the log odds by less than {_FAINTEST_LOG_ODDS}"
ALL_AGAINST = "all against: no region was found to raise the score"

_CONTRIBUTIONS_HEADER = ["path", "target", "toward", "input", "column", "contribution"]
_COLUMNS_AT_ONCE = 256


@dataclass(frozen=True)
class Map:
    """`values` lie on the model's grid, and positive ones speak for `toward`. `note` warns of this map, or is empty."""

    target: str
    toward: str
    method: str
    values: np.ndarray
    note: str


def explain(
    folder: Path,
    files: Sequence[str | Path],
    out: Path,
    target: str | None,
    methods: Sequence[str],
    *,
    trust_code: bool = False,
) -> str:
    """Write the maps, maps.csv and maps.json, and return what their reader should know.

    Args:
        folder: A finished run, or its model/ folder.
        files: Scans, folders of a DICOM series, or tables of scans.
        out: A new folder.
        target: The target to explain, or None for all.
        methods: Some of `occlusion` and `gradcam`.
        trust_code: Import the encoder's code, if the folder names some.
    """
    require_new(out, folder=True)
    if not methods or not set(methods) <= set(METHODS):
        raise InputError(f"The methods are [{listing(methods)}]. Choose from: {listing(METHODS)}.")
    model = load_model(folder, trust_code=trust_code)
    targets = _chosen_targets(model, target)
    messages = list(card.estimates(model.info))
    sources = find_sources(model, files, columns=given_columns(model))
    scorer = model.scorer(targets) if isinstance(model, SavedModel) else None
    if scorer is None or not isinstance(model, SavedModel):
        readings = require_all(read_for([model], sources)[0])
        with atomic_folder(out.absolute()) as scratch:
            _write_lists(model, [], scratch)
            _write_contributions(model, targets, sources, readings, scratch)
        return "\n".join([*messages, *_flags(sources, readings), *_contributions_note(model, out)])

    obstacle = _grad_cam_obstacle(model)
    if "gradcam" in methods and obstacle:
        if "occlusion" not in methods:
            raise InputError(f"{model.folder}: Grad-CAM cannot follow this model's {obstacle}. Use --method occlusion.")
        methods = ["occlusion"]
        messages.append(f"Grad-CAM cannot follow this model's {obstacle}, so there are occlusion maps only.")
    explainer = Explainer(model, scorer, targets, methods)

    # Every scan is checked before the first map is made.
    with tempfile.TemporaryDirectory() as temporary:
        store = ScanStore(model, sources, Path(temporary))
        scans = read_each(store.prepare, range(len(sources)))
        (checked,) = encode_all([model], scans, len(sources))
        readings = require_all(for_probes(model, sources, checked))

        records = []
        with atomic_folder(out.absolute()) as scratch, progress("Explaining", len(sources)) as advance:
            for position, (source, reading) in enumerate(zip(sources, readings, strict=True)):
                scan, writer = store.load(position)
                maps = explainer.maps(scan, reading)
                records += _write_maps(writer, source, reading, maps, scratch, number=position + 1)
                advance("")
            _write_lists(model, records, scratch)
            _write_contributions(model, targets, sources, readings, scratch)

    messages += _flags(sources, readings)
    messages += _note_summary(records)
    messages += _contributions_note(model, out)
    messages.append(f"{len(records)} map(s), listed in {out / 'maps.csv'}")
    return "\n".join(messages)


def _chosen_targets(model: Model, name: str | None) -> list[str]:
    targets = model.info.targets
    chosen = [target for target in targets if name is None or target.casefold() == name.casefold()]
    if not chosen:
        raise InputError(
            f'{model.folder}: it has no target "{name}".{did_you_mean(str(name), targets)} '
            f"Choose from: {listing(targets, 30)}."
        )
    return chosen


def _flags(sources: Sequence[Source], readings: Sequence[Reading]) -> list[str]:
    flagged = [(source.name, reading.flags()) for source, reading in zip(sources, readings, strict=True)]
    return list(flag_summary(flagged).values())


def _write_contributions(
    model: Model, targets: Sequence[str], sources: Sequence[Source], readings: Sequence[Reading], folder: Path
) -> None:
    if _listed_inputs(model):
        scans = zip(sources, readings, strict=True)
        rows = (
            _contribution_rows(model, target, source.name, reading) for source, reading in scans for target in targets
        )
        write_csv(folder / "contributions.csv", _CONTRIBUTIONS_HEADER, chain.from_iterable(rows))


def _contributions_note(model: Model, out: Path) -> list[str]:
    if not _listed_inputs(model):
        return []
    return [f"What regions and table columns add to each score is in no map, but in {out / 'contributions.csv'}"]


def _grad_cam_obstacle(model: SavedModel) -> str | None:
    """Return the part of the model that Grad-CAM cannot follow, if there is one."""
    if not model.predictor.is_plain:
        return "inputs or probe"
    if not supports_grad_cam(model.network):
        return "encoder"
    if not model.config.model.is_plain:  # no one block's map then holds all that the score comes from
        return "read-out"
    return None


class Explainer:
    """Makes the maps of some targets, with one model for all scans and methods."""

    def __init__(self, model: SavedModel, scorer: Scorer, targets: Sequence[str], methods: Sequence[str]) -> None:
        self.model = model
        self.targets = targets
        self.methods = methods
        hardware = choose_hardware(Train(precision="fp32"))
        self.scorer = scorer
        hardware.place(self.scorer)
        self.template = torch.tensor(model.reference["template"]).to(hardware.device)

    def maps(self, scan: Prepared, reading: Reading) -> Iterator[Map]:
        image = self.model.inputs([scan])[0].to(self.template.device)
        columns, towards = self._explained(reading)
        with torch.no_grad():
            scores = self.scorer(image[None])[0, columns].tolist()
        for method in self.methods:
            # `parts` turns a map's mean into its total effect on the score.
            if method == "occlusion":
                maps = occlusion(self.scorer, image, self.template, overlap=0.5)[columns]
                parts = occlusion_passes(image.shape[1:])
            else:
                maps = grad_cam(self.scorer, image, columns, self.template)
                parts = 1
            for target, toward, score, values in zip(self.targets, towards, scores, maps, strict=True):
                note = map_note(values, parts, score, log_odds=bool(self.model.info.classes(target)))
                if note in (EMPTY, UNDEFINED):
                    values = np.zeros_like(values)  # scaled to its own peak, rounding error would look like a finding
                yield Map(target, toward, method, values, note)

    def _explained(self, reading: Reading) -> tuple[list[int], list[str]]:
        """Return each target's column of the scorer, and what it speaks for: of many classes, the predicted one."""
        columns = []
        towards = []
        first_column = 0
        for target in self.targets:
            explained, toward = _explained_class(self.model, target, reading)
            count = len(self.model.info.classes(target))
            columns.append(first_column + (explained if count > 2 else 0))
            towards.append(toward)
            first_column += count if count > 2 else 1
        return columns, towards


def map_note(values: np.ndarray, parts: int, score: float, log_odds: bool) -> str:
    """Return why a map shows less than it seems to, or "" for an ordinary one."""
    effect = parts * float(np.abs(values).mean())
    if not np.isfinite(effect):
        return UNDEFINED
    rounding = _ROUNDING * abs(score)
    if effect <= rounding:
        return EMPTY
    if log_odds and effect < _FAINTEST_LOG_ODDS:
        return FAINT
    if parts * values.max() <= rounding:
        return ALL_AGAINST
    return ""


def _write_maps(
    writer: Writer, source: Source, reading: Reading, maps: Iterator[Map], folder: Path, number: int
) -> list[dict[str, Any]]:
    """Write one scan's maps, and return their records for maps.json."""
    first_file = each_file(source.path)[0]
    scan_name = safe_name(first_file.name.partition(".")[0])
    records = []
    for made in maps:
        warnings = reading.flags()
        if made.note:
            warnings.append(made.note)
        stem = f"{number:03d}_{scan_name}_{safe_name(made.target)}_{made.method}"
        records.append(
            {
                "path": source.name,
                "target": made.target,
                "toward": made.toward,
                "method": made.method,
                "map": writer.write(made.values, warnings, folder, stem),
                "flags": reading.flags(),
                "note": made.note,
                "peak": float(np.abs(made.values).max()),
            }
        )
    return records


def _write_lists(model: Model, records: list[dict[str, Any]], folder: Path) -> None:
    header = ["path", "target", "toward", "method", "map", "flag", "note", "peak"]
    rows = []
    for record in records:
        cells = record | {"flag": "; ".join(record["flags"])}
        rows.append([cells[column] for column in header])
    write_csv(folder / "maps.csv", header, rows)
    about = {"model": str(model.folder), "simulated": model.info.simulated}
    write_json(folder / "maps.json", about | {"maps": records})


def _note_summary(records: list[dict[str, Any]]) -> list[str]:
    """Return a sentence for each note, which counts and names its maps."""
    noted: dict[str, list[str]] = {}
    for record in records:
        if record["note"]:
            noted.setdefault(record["note"], []).append(record["map"])
    return [f'Noted "{note}": {len(names)} map(s) ({listing(names, 3)}).' for note, names in noted.items()]


def _listed_inputs(model: Model) -> list[str]:
    """Return the inputs that are no image, and so get rows of contributions.csv in place of a map."""
    predictor = model.predictor
    return [name for name in predictor.inputs if name == str(REGIONS) or name in predictor.encodings]


def _explained_class(model: Model, target: str, reading: Reading) -> tuple[int, str]:
    """Return the class that is explained and its name: of many the predicted one, and of two the second."""
    classes = model.info.classes(target)
    if len(classes) > 2:
        predicted = int(model.predictor.predict(target, stacked_inputs([reading]))[0].argmax())
        return predicted, classes[predicted]
    return (1, classes[1]) if classes else (0, "a higher value")


def _contribution_rows(model: Model, target: str, name: str, reading: Reading) -> Iterator[list[object]]:
    """Yield a row for each column: how far the score falls when it is replaced by its training mean."""
    predictor = model.predictor
    output, toward = _explained_class(model, target, reading)
    for input_name in _listed_inputs(model):
        if input_name not in predictor.probes[target]:
            continue
        values = predictor.probed(input_name, stacked_inputs([reading]))[0]
        falls = _falls(predictor.probes[target][input_name], values, output)
        if input_name in predictor.encodings:
            columns = predictor.encodings[input_name].names
        else:
            assert isinstance(model, SavedModel), "only regions have no encoding"
            columns = model.region_names
        for column, fall in zip(columns, falls, strict=False):  # with no covariate, there is a column of zeros
            yield [name, target, toward, input_name.partition("_")[0], column, fall]


def _falls(probe: Probe, values: np.ndarray, output: int) -> list[float]:
    def score(rows: np.ndarray) -> np.ndarray:
        """As in the maps: the value, the log odds of two classes, or one logit against the mean of all."""
        outputs = probe.outputs(rows)
        if outputs.shape[1] == 1:
            return outputs[:, 0]
        return outputs[:, output] - (outputs[:, 0] if outputs.shape[1] == 2 else outputs.mean(1))

    falls = []
    for start in range(0, len(values), _COLUMNS_AT_ONCE):
        is_replaced = np.eye(min(_COLUMNS_AT_ONCE, len(values) - start), len(values), start, bool)
        falls += (score(values[None]) - score(np.where(is_replaced, probe.mean, values))).tolist()
    return falls
