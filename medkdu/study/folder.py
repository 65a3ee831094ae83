"""The run folder: whose it is, and where things lie in it."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from medkdu.config.documents import validate
from medkdu.config.recipes import dump_recipe, flatten
from medkdu.config.schema import Config
from medkdu.data.cache import cache_folder
from medkdu.errors import InputError, listing
from medkdu.files import PARTIAL, read_json, write_json, write_text

# Where things are and what runs them may change between a stop and a resume. What the files hold
# may not, and the fingerprint sees to that.
_PLACES = {"root": True, "table": True, "stack": True, "sites": True}
_FREE: dict[str, Any] = {
    "format": True,
    "cache": True,
    "data": _PLACES,
    "pretrain_data": _PLACES,
    "prior": {"path"},
    "eval": {"atlas"},
    "train": {"device", "workers", "save_minutes", "tensorboard"},
}
_SECONDS_TO_SET_UP = 20
_ELSEWHERE = "Choose another --out."


@dataclass(frozen=True)
class RunFolder:
    path: Path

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

    def fit(self, name: str) -> Path:
        return self.path / "fits" / name

    def check(self, config: Config) -> None:
        """Refuse a folder that holds anything but a run of this recipe. Writes nothing."""
        require_outside_data(self.path, config, "the run", "Choose an --out outside it.")
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path}: this is a file, not a folder. {_ELSEWHERE}")
        if not (self.path / "run.json").exists():
            own = {self.simulated} if config.data.folder.is_relative_to(self.simulated) else set()
            others = sorted(p.name for p in set(self.path.iterdir()) - own if not p.name.startswith("."))
            if others:
                raise InputError(f"{self.path}: the folder holds other files ({listing(others, 4)}). {_ELSEWHERE}")
            return
        record = self.path / "run.json"
        stored = _identity(validate(Config, read_json(record)["recipe"], str(record)))
        wanted = _identity(config)
        if changes := [
            f"{key} is {stored[key]} there and {new} here" for key, new in wanted.items() if stored[key] != new
        ]:
            raise InputError(f"{self.path} holds a different run: {listing(changes, 4)}. {_ELSEWHERE}")

    @contextmanager
    def claim(self, config: Config, about: Mapping[str, Any], fits: Sequence[str], whole: bool) -> Iterator[None]:
        """Hold these fits for one process, and if `whole` the rest of the folder too.

        `about` is the data's fingerprint and the folds. The folder becomes a new run, or must already be this one.
        """
        with ExitStack() as held, ExitStack() as briefly:
            # Jobs for other folds may be setting up at this moment, which takes a second.
            (held if whole else briefly).enter_context(self._lock(".lock", 0 if whole else _SECONDS_TO_SET_UP))
            self.check(config)
            record = self.path / "run.json"
            if not record.exists():
                write_json(record, {"data": about["data"], "recipe": config.model_dump(mode="json", exclude=_FREE)})
            elif read_json(record)["data"] != about["data"]:
                raise InputError(
                    f"{self.path} holds a different run: the recipe is the same, but the scans, table, folds or "
                    f"prior file are not. {_ELSEWHERE}"
                )
            for name in fits:
                held.enter_context(self._lock(f".lock-{name}", 0))
            for folder in [self.path] if whole else map(self.fit, fits):
                for leftover in list(folder.rglob(f".*{PARTIAL}")):
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
            write_text(self.path / "config.yaml", dump_recipe(config))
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


def _identity(config: Config) -> dict[str, Any]:
    return dict(flatten(config.model_dump(mode="json", exclude=_FREE)))
