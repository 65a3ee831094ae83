"""The run folder: whose it is, and where things lie in it."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from medkdu.console import say
from medkdu.data.cache import cache_folder, digest
from medkdu.errors import InputError, listing
from medkdu.evaluation.model_ids import INITIAL, RANDOM
from medkdu.evaluation.records import Results
from medkdu.files import PARTIAL, read_json, write_json, write_text
from medkdu.methods import METHODS
from medkdu.recipe.documents import validate
from medkdu.recipe.identity import differences, identity, own_parts, without_free_keys
from medkdu.recipe.loading import dump_recipe, load_recipe
from medkdu.recipe.schema import Config
from medkdu.study.store import EMBEDDING, ENCODER, Store

_SECONDS_TO_SET_UP = 20
_ELSEWHERE = "Choose another --out."


@dataclass(frozen=True)
class RunFolder:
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
    def survey(self) -> Path:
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
        """What an evaluation has done so far. It goes when the report is written."""
        return self.path / "evaluating"

    @property
    def is_complete(self) -> bool:
        if (self.model / "model.json").exists() and not self.stored_config().eval.targets:
            return True
        return all(path.exists() for path in (self.results, self.path / "predictions.csv", self.report, self.model))

    def read_results(self) -> Results:
        return cast(Results, read_json(self.results))

    def probes(self, fold: int) -> Path:
        return self.path / "probes" / f"fold-{fold}.safetensors"

    def fit(self, name: str) -> Path:
        return self.path / "fits" / name

    def candidate(self, name: str) -> "RunFolder":
        """Where one candidate of `select` has its own fits."""
        return RunFolder(self.path / "candidates" / name)

    def candidates(self) -> list["RunFolder"]:
        return [RunFolder(path) for path in sorted(self.path.glob("candidates/*/"))]

    def finalists(self, split: str) -> Path:
        return self.path / "candidates" / f"finalists-{split}.json"

    def fit_names(self) -> list[str]:
        return [path.name for path in self.path.glob("fits/*")]

    def store(self, name: str) -> Store:
        return Store(self.fit(name))

    def check(self, config: Config, is_planned: bool = False) -> None:
        """Refuse a folder that holds anything but a run of this recipe. Writes nothing.

        Until the recipe `is_planned`, its targets may stand for findings that only the table can name.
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
        if not is_planned and any(target.listed_in for target in stored.eval.targets):
            different.pop("eval.targets", None)
        changes = [f"{key} is {there} there and {here} here" for key, (there, here) in different.items()]
        if changes:
            raise InputError(f"{self.path} holds a different run: {listing(changes, 4)}. {self._remedy(stored)}")
        if not self.results.exists() and self.revision > _revision(config.method):
            self.require_current_objective()

    def opens_as_it_is(self, config: Config) -> bool:
        """Return whether an earlier release finished this run, from files that have not changed since, and say so.

        Today's checks may refuse those files, or fold them differently, so their fingerprint cannot tell.
        """
        if not self.record.exists() or "details" in read_json(self.record) or not self.is_complete:
            return False
        try:
            is_same = not own_parts(config) and _inputs(load_recipe(self.recipe)) == _inputs(config)
        except InputError:
            return False
        begun = self.record.stat().st_mtime_ns
        files = (file for path in _inputs(config) for file in chain([path], path.rglob("*")))
        if not is_same or not all(file.exists() and file.stat().st_ctime_ns <= begun for file in files):
            return False
        warning = self.objective_warning() or f"{self.path} was finished by an earlier medkdu."
        say(f"Warning: {warning} It is left as it is. For today's scores, use another --out.", style="yellow")
        return True

    @property
    def revision(self) -> int:
        """The revision of the method's objective that this run was trained with."""
        return read_json(self.record).get("revision", 1)

    def stored_config(self) -> Config:
        """Return the recipe without its paths. A key that is newer than the run has its default."""
        return validate(Config, read_json(self.record)["recipe"], str(self.record))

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

    def require_current_objective(self) -> None:
        """Refuse to add to a training that another objective began."""
        warning = self.objective_warning()
        if warning:
            raise InputError(
                f"{warning} Going on would mix two objectives in one run. Train it anew with another --out, or "
                "finish it with the medkdu that began it."
            )

    def _set_encoders_aside(self, method: str) -> Path:
        """Move all that an earlier objective trained into a folder of its own, and return that. Priors stay."""
        aside = self.path / f"revision-{self.revision}"
        paths = [path for path in (self.model, self.unfinished) if path.exists()]
        for fit in set(self.fit_names()) - {RANDOM.base, INITIAL.base}:
            for pattern in (ENCODER, EMBEDDING, method, "finetune*"):
                paths += self.fit(fit).glob(pattern)
        for path in paths:
            moved = aside / path.relative_to(self.path)
            moved.parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
        return aside

    def _record_run(self, config: Config, about: Mapping[str, Any]) -> None:
        """Write run.json. An unfinished run of a corrected objective goes on with the present one, from its start."""
        warning = self.objective_warning()
        if warning and (self.results.exists() or self.is_complete):
            say(f"Warning: {warning} For the scores of the present one, run it into another --out.", style="yellow")
            return
        if warning:
            aside = self._set_encoders_aside(config.method)
            say(f"Warning: {warning} Its encoders are trained anew. The earlier ones are in {aside}.", style="yellow")
        if not self.record.exists() or not self.is_complete:
            record = {"recipe": without_free_keys(config), "revision": _revision(config.method)}
            write_json(self.record, {"data": about["data"], "details": about["details"], **record})

    def _require_same_data(self, about: Mapping[str, Any]) -> None:
        record = read_json(self.record)
        details = record.get("details", {})
        if not details and self.results.exists():  # an earlier release listed the features in its results alone
            features = self.read_results()["provenance"].get("columns", {}).get("features", [])
            details = {"the names of the features": digest(features)}
        changed = [what for what, now in about["details"].items() if details.get(what, now) != now]
        if record["data"] != about["data"]:
            changed = ["the scans, table, folds or files of the prior, weights or own code"]
        if not changed:
            return
        message = f"{self.path} holds a different run: the recipe is the same, but {listing(changed)} are not."
        if "details" not in record:
            message += " An earlier medkdu began it, which may have read or folded the same files differently."
        raise InputError(f"{message} {self._reuse_remedy()}")

    def _reuse_remedy(self) -> str:
        return f"Choose another --out, and add {shlex.join(['--reuse', str(self.path)])} to keep what still holds."

    def _remedy(self, stored: Config) -> str:
        """How to go on with the run that is here, if that would work."""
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
    def claim(self, config: Config, about: Mapping[str, Any], fits: Sequence[str], whole: bool) -> Iterator[None]:
        """Hold these fits for one process, and if `whole` the rest of the folder too.

        `about` is the data's fingerprint and the folds. The folder becomes a new run, or must already be this one.
        """
        with ExitStack() as held, ExitStack() as briefly:
            # Jobs for other folds may be setting up at this moment, which takes a second.
            (held if whole else briefly).enter_context(self._lock(".lock", 0 if whole else _SECONDS_TO_SET_UP))
            self.check(config, is_planned=True)
            if self.record.exists():
                self._require_same_data(about)
            for name in fits:
                held.enter_context(self._lock(f".lock-{name}", 0))
            self._record_run(config, about)
            for folder in [self.path] if whole else map(self.fit, fits):
                for leftover in list(folder.rglob(f".*{PARTIAL}")):
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
            write_text(self.recipe, dump_recipe(config))
            write_json(self.path / "folds.json", {key: about[key] for key in ("protocol", "folds")})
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


def check_cache(config: Config) -> None:
    require_outside_data(cache_folder(config), config, "the cache", "Set cache=DIR to a folder outside it.")


def require_outside_data(path: Path, config: Config, what: str, remedy: str) -> None:
    for data in (config.data, config.pretrain_data):
        if data.given and path.resolve().is_relative_to(data.folder.resolve()):
            raise InputError(f"{path}: {what} would be written into the data folder {data.folder}. {remedy}")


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
