"""The run folder: where things lie in it, and whose it is. Reading never computes anything."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from filelock import FileLock, Timeout
from torch import nn

from medkdu import upgrade
from medkdu.cohort.folds import Design
from medkdu.data.cache import cache_folder, digest
from medkdu.data.feature_matrix import Features
from medkdu.data.file_search import lists_participants
from medkdu.errors import InputError, listing
from medkdu.evaluation.records import Results
from medkdu.files import PARTIAL, read_json, write_json, write_text
from medkdu.images import pictures
from medkdu.images.mri import volume_files
from medkdu.methods import METHODS
from medkdu.recipe.fields import validate
from medkdu.recipe.loading import dump_recipe, load_recipe
from medkdu.recipe.schema import Config, differences, identity, own_parts, without_free_keys
from medkdu.recipe.yaml_files import read_yaml
from medkdu.training.checkpoints import load_weights

PRIOR_OF_TRAINING_SCANS = "prior-train.safetensors"
PRIOR_OF_SCORED_SCANS = "prior.safetensors"
KERNEL = "kernel.json"
ENCODER = "encoder.safetensors"
EMBEDDING = "embedding.safetensors"
VIEWS = "views.safetensors"

_SECONDS_TO_SET_UP = 120
_ELSEWHERE = "Choose another --out."
_IMAGE_SUFFIXES = (*volume_files.SUFFIXES, *pictures.SUFFIXES, ".dcm")
_FEWEST_SCANS = 10  # fewer may be plots, or an atlas


class Fingerprint(NamedTuple):
    """Digests of all that a run reads beside its recipe. A folder is resumed only if they are the same.

    Attributes:
        data: Of the scans, table and folds, and of the files of the prior, the weights and the user's own code.
        details: Of further things, each by what a message calls it.
    """

    data: str
    details: dict[str, str]


@dataclass(frozen=True)
class FitFolder:
    """The outputs of one fit, or of a baseline's encoder, in a folder of the run's `fits`."""

    path: Path

    def training_prior(self) -> Features:
        return Features.load(self.path / PRIOR_OF_TRAINING_SCANS)

    def scored_prior(self) -> Features | None:
        """Return None where the prior does not cover the scored cohort."""
        path = self.path / PRIOR_OF_SCORED_SCANS
        return Features.load(path) if path.exists() else None

    def kernel(self) -> dict[str, Any] | None:
        """Return σ and the share that it keeps, if the method has a kernel."""
        path = self.path / KERNEL
        if not path.exists():
            return None
        return {key: value for key, value in read_json(path).items() if key != "format"}

    def load_encoder(self, network: nn.Module) -> nn.Module:
        """Fill `network` with the trained weights, and return it."""
        load_weights(self.path / ENCODER, network)
        return network

    def views(self) -> Features:
        """Its values are (scans, views, features)."""
        return Features.load(self.path / VIEWS)

    def embedding(self) -> Features:
        return Features.load(self.path / EMBEDDING)


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run. docs/formats.md lists its files."""

    path: Path

    @property
    def record(self) -> Path:
        """What a later command must match to go on in this folder."""
        return self.path / "run.json"

    @property
    def recipe(self) -> Path:
        return self.path / "config.yaml"

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def diagnosis(self) -> Path:
        return self.path / "diagnosis.json"

    @property
    def data_check(self) -> Path:
        return self.path / "check.html"

    @property
    def simulated(self) -> Path:
        """Where the demo keeps its scans."""
        return self.path / "simulated"

    @property
    def stages(self) -> Path:
        """The key of each stage, by which another run can reuse it."""
        return self.path / "stages.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def unfinished(self) -> Path:
        """What an evaluation has done so far. It goes when all else is written."""
        return self.path / "evaluating"

    @property
    def is_complete(self) -> bool:
        if (self.model / "model.json").exists() and not self.stored_config().eval.targets:
            return True
        is_scored = all(path.exists() for path in (self.results, self.path / "predictions.csv", self.model))
        return is_scored and (self.report.exists() or not (self.unfinished.exists() or self._wants_a_report()))

    def _wants_a_report(self) -> bool:
        """Return what the last command's `eval.report` was."""
        stored = read_yaml(self.recipe) if self.recipe.exists() else {}
        return (stored.get("eval") or {}).get("report") != "false"

    def read_results(self) -> Results:
        return cast(Results, upgrade.results(read_json(self.results)))

    def probes(self, fold: int) -> Path:
        return self.path / "probes" / f"fold-{fold}.safetensors"

    def fit(self, name: str) -> FitFolder:
        return FitFolder(self.path / "fits" / name)

    def candidate(self, name: str) -> "RunFolder":
        """Where one candidate of `select` has its own fits."""
        return RunFolder(self.path / "candidates" / name)

    def candidates(self) -> list["RunFolder"]:
        return [RunFolder(path) for path in sorted(self.path.glob("candidates/*/"))]

    def finalists(self, split: str) -> Path:
        return self.path / "candidates" / f"finalists-{split}.json"

    def check(self, config: Config, is_resolved: bool = False) -> None:
        """Refuse a folder that holds anything but a run of this recipe. Writes nothing.

        Until the recipe `is_resolved`, its targets may stand for findings that only the table can name.
        """
        require_outside_data(self.path, config, "the run", "Choose an --out outside it.")
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path}: this is a file, not a folder. {_ELSEWHERE}")
        if not self.record.exists():
            own = {self.simulated} if config.data.folder.is_relative_to(self.simulated) else set()
            others = sorted(p.name for p in set(self.path.iterdir()) - own if not p.name.startswith("."))
            if others:
                raise InputError(f"{self.path}: the folder holds other files ({listing(others, 4)}). {_ELSEWHERE}")
            return
        stored = self.stored_config()
        different = differences(stored, config)
        if not is_resolved and any(target.listed_in for target in stored.eval.targets):
            different.pop("eval.targets", None)
        changes = [f"{key} is {there} there and {here} here" for key, (there, here) in different.items()]
        if changes:
            raise InputError(f"{self.path} holds a different run: {listing(changes, 4)}. {self._remedy(stored)}")
        warning = self.objective_warning()
        if warning and not self.is_complete:
            raise InputError(
                f"{warning} Going on would mix two objectives in one run. Train it anew with another --out, or "
                "finish it with the medkdu that began it. Nothing in the folder was changed."
            )

    def is_shown_as_it_is(self, config: Config) -> bool:
        """Return whether this is a finished run that is shown as it is, without reading its data again."""
        if not (self.record.exists() and self.is_complete) or own_parts(config):
            return False
        try:
            reads_the_same = _inputs(load_recipe(self.recipe)) == _inputs(config)
        except InputError:
            return False
        return reads_the_same and upgrade.has_unchanged_inputs(self.record, _inputs(config))

    def _read_record(self) -> dict[str, Any]:
        return upgrade.run_record(read_json(self.record), self.results, digest)

    @property
    def revision(self) -> int:
        """The revision of the method's objective that this run was trained with."""
        return self._read_record()["revision"]

    @property
    def data_digest(self) -> str:
        """The `data` of the fingerprint that this folder was claimed with."""
        return self._read_record()["data"]

    def stored_config(self) -> Config:
        """Return the recipe without its paths. A key that is newer than the run has its default."""
        return validate(Config, self._read_record()["recipe"], str(self.record))

    def objective_warning(self) -> str | None:
        """Return a sentence if an encoder here was trained with another revision of its method's objective."""
        if not self.record.exists():
            return None
        method = self.stored_config().method
        revision = self.revision
        if revision == _revision(method):
            return None
        weights = [*self.path.glob(f"fits/*/{ENCODER}"), *self.path.glob(f"fits/*/{method}/checkpoint*")]
        if not weights and not self.results.exists():
            return None
        if revision > _revision(method):
            return f"{self.path} was trained by a newer medkdu, whose {method} has another objective."
        return f"{self.path} was trained by an earlier medkdu, whose {method} has since been corrected."

    def _require_same_data(self, fingerprint: Fingerprint) -> None:
        record = self._read_record()
        changed = [what for what, now in fingerprint.details.items() if record["details"].get(what, now) != now]
        if record["data"] != fingerprint.data:
            changed = ["the scans, table, folds or files of the prior, weights or own code"]
        if changed:
            cause = f"{self.path} holds a different run: the recipe is the same, but {listing(changed)} are not."
            raise InputError(" ".join(filter(None, [cause, record.get("caution"), self._reuse_remedy()])))

    def _reuse_remedy(self) -> str:
        return f"Choose another --out, and add {shlex.join(['--reuse', str(self.path)])} to keep what still holds."

    def _remedy(self, stored: Config) -> str:
        """Say how to go on with the run that is here, if that would work."""
        try:
            recipe_is_intact = identity(load_recipe(self.recipe)) == identity(stored)
        except InputError:
            recipe_is_intact = False
        if not recipe_is_intact:
            return self._reuse_remedy()
        command = shlex.join(["medkdu", "run", str(self.recipe), "--out", str(self.path)])
        lines = [f"{self._reuse_remedy()} Or resume that run with its own values:", f"  {command}"]
        if (self.path.parent / "sweep.json").exists():
            lines.append(f"For its whole sweep, add the same sweep keys and give --out {self.path.parent}.")
        return "\n".join(lines)

    @contextmanager
    def claim(
        self, config: Config, fingerprint: Fingerprint, design: Design, fits: Sequence[Path], whole: bool
    ) -> Iterator[None]:
        """Hold the folders of these fits for one process, and if `whole` the rest of the run's too.

        The folder becomes a new run, or must already be this one.
        """
        with ExitStack() as held, ExitStack() as briefly:
            if whole:
                held.enter_context(self._lock(".lock", 0))
            else:  # jobs for other folds may be setting up at this moment, which takes a second
                briefly.enter_context(self._lock(".lock", _SECONDS_TO_SET_UP))
            self.check(config, is_resolved=True)
            if self.record.exists():
                self._require_same_data(fingerprint)
            for folder in fits:
                name = "-".join(part for part in folder.relative_to(self.path).parts if part != "fits")
                held.enter_context(self._lock(f".lock-{name}", 0))
            if not (self.record.exists() and self.is_complete):
                recipe = {"recipe": without_free_keys(config), "revision": _revision(config.method)}
                write_json(self.record, fingerprint._asdict() | recipe)
            for folder in [self.path] if whole else fits:
                _remove_partial_files(folder)
            write_text(self.recipe, dump_recipe(config))
            write_json(self.path / "folds.json", {"protocol": design.protocol, "folds": design.groups})
            briefly.close()
            yield

    def _lock(self, name: str, seconds: float) -> AbstractContextManager[object]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return FileLock(self.path / name).acquire(timeout=seconds)
        except Timeout:
            raise InputError(f"{self.path}: another process is running here. Wait for it. {_ELSEWHERE}") from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot be written ({error.strerror}). {_ELSEWHERE}") from error


def _remove_partial_files(folder: Path) -> None:
    """Remove what a process that was killed had begun to write."""
    for leftover in list(folder.rglob(f".*{PARTIAL}")):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink(missing_ok=True)


def check_cache(config: Config) -> None:
    require_outside_data(cache_folder(config), config, "the cache", "Set cache=DIR to a folder outside it.")


def require_outside_data(path: Path, config: Config, what: str, remedy: str) -> None:
    """Refuse a path in a data folder. A study of a table may write beside its table, unless that lies among scans."""
    place = path.resolve()
    for data in (config.data, config.pretrain_data):
        if not data.given or not place.is_relative_to(data.folder.resolve()):
            continue
        if config.traits.has_images or data.root or (data.table and _is_among_scans(place, data.table)):
            raise InputError(f"{path}: {what} would be written into the data folder {data.folder}. {remedy}")


def _is_among_scans(place: Path, table: Path) -> bool:
    """Return whether scans lie on the way from a table's folder to a place in it, or beside a participants table."""
    root = table.parent.resolve()
    folders = [folder for folder in (place, *place.parents) if folder.is_relative_to(root)]
    if lists_participants(table):
        folders += root.glob("*/")
    return any(sum(map(_is_a_scan, folder.glob("*"))) >= _FEWEST_SCANS for folder in folders)


def _is_a_scan(path: Path) -> bool:
    """BIDS's folder of a subject counts as one."""
    return path.name.lower().endswith(_IMAGE_SUFFIXES) or (path.name.startswith("sub-") and path.is_dir())


def _inputs(config: Config) -> list[Path]:
    """Return the files and folders that a recipe reads."""
    paths = [config.prior.path, config.eval.atlas, config.eval.features_table]
    names = [config.model.weights]
    for data in (config.data, config.pretrain_data):
        paths += [data.table, data.stack, *(join.table for join in data.join)]
        if data.given and (config.traits.has_images or not data.table):
            paths.append(data.folder)
        names.append(data.sites)
    paths += [Path(name) for name in names if name and Path(name).exists()]  # the others are a hub's, or shipped
    return [path.resolve() for path in paths if path]


def _revision(method: str) -> int:
    return METHODS[method].revision if method in METHODS else 1
