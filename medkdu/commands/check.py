"""`medkdu check`: builds a study without running it, and forecasts its time, memory and disk."""

import tempfile
from pathlib import Path

import pandas as pd
import psutil

from medkdu.cohort.problems import require_no_bad_rows
from medkdu.console import byte_size, duration
from medkdu.data.cache import cache_folder, if_writable
from medkdu.files import require_new
from medkdu.recipe.loading import Sweep
from medkdu.recipe.schema import Config
from medkdu.runs.folder import require_outside_data
from medkdu.study.build import build_without_bad_rows
from medkdu.study.data_check import introduce, write_data_check
from medkdu.study.keys import fingerprint
from medkdu.study.stages import costs_of_study
from medkdu.study.study import Study
from medkdu.training.hardware import choose_hardware


def check_all(loaded: Config | Sweep, page: Path | None) -> list[str]:
    """Check a run, or every run of a sweep, and return the warnings. `page` and the forecast are for the first."""
    configs = [point.config for point in loaded.points] if isinstance(loaded, Sweep) else [loaded]
    first = check(configs[0], page)
    of_the_others = [warning for config in configs[1:] for warning in check(config).warnings]
    warnings = list(dict.fromkeys([*first.warnings, *of_the_others]))
    table = forecast_table(first)
    if table is not None:
        print(*_forecast_lines(first, table), sep="\n", flush=True)
        if len(configs) > 1:
            print(f"  That is the first of {len(configs)} runs. They share the stages that they have in common.")
    if first.data.targets or first.config.eval.says_no_targets:
        print(f"Ready to run, with {len(warnings)} warning(s).")
    else:
        print(f"Ready for medkdu pretrain, with {len(warnings)} warning(s). A run needs eval.targets.")
    return warnings


def check(config: Config, page: Path | None = None) -> Study:
    """Check one run. The page is written even over bad rows, to help find what is wrong with them."""
    if page:
        require_outside_data(page, config, "the page", "Choose an --out outside it.")
        is_an_earlier_check = page.is_file() and b"<title>Data check" in page.read_bytes()[:1000]
        if not is_an_earlier_check:
            require_new(page, folder=False)
    study = build_without_bad_rows(config, needs_targets=False)
    page = page or _folder_for_checks(config) / f"{fingerprint(study).data[:16]}.html"
    introduce(study)
    print(*write_data_check(study, page), f"Thumbnails and every problem: {page}", sep="\n", flush=True)
    require_no_bad_rows(study.cohorts)
    return study


def _folder_for_checks(config: Config) -> Path:
    """Return a folder in the cache, or a temporary one where the cache cannot be written."""
    folder = cache_folder(config) / "checks"
    with if_writable(cache_folder(config)):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return Path(tempfile.mkdtemp(prefix="medkdu-check-"))


def forecast_table(study: Study) -> pd.DataFrame | None:
    """Return the seconds, and the bytes of memory and disk, of each kind of stage and of all. None if a trial fails."""
    costs = costs_of_study(study)
    if not costs:
        return None
    table = pd.DataFrame(costs).groupby("stage", sort=False).agg({"seconds": "sum", "memory": "max", "disk": "sum"})
    table["memory"] += psutil.Process().memory_info().rss
    table.loc["The study"] = [table["seconds"].sum(), table["memory"].max(), table["disk"].sum()]
    return table


def _forecast_lines(study: Study, table: pd.DataFrame) -> list[str]:
    hardware = choose_hardware(study.config.train)
    lines = [f"Forecast from short trials on this machine ({hardware.device}, {hardware.precision}, one process):"]
    lines.append(f"  {'':12}{'Time':>10}{'Memory':>10}{'Disk':>10}")
    for stage, (seconds, memory, disk) in table.iterrows():
        lines.append(f"  {stage:12}{duration(seconds):>10}{byte_size(memory):>10}{byte_size(disk):>10}")
    if study.pretraining:
        cached = sum(len(scans) * scans.image_bytes for scans in study.pretraining.all_scans)
        lines.append(f"  The prepared images take another {byte_size(cached)}, in the cache.")
    return lines
