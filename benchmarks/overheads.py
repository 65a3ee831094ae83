"""What the trials of `loss.share=auto` and the measures of the features cost, beside the training itself.

python benchmarks/overheads.py RECIPE [KEY=VALUE...]
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

from medkdu.recipe.loading import load_recipe, parse_overrides
from medkdu.study import stages
from medkdu.study.monitor import FeatureMonitor
from medkdu.study.pretraining import Pretraining
from medkdu.study.run import run_study

seconds: Counter[str] = Counter()


def timed(name: str, function: Callable) -> Callable:
    def with_a_clock(*args: object, **kwargs: object) -> object:
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[name] += time.perf_counter() - started
        return result

    return with_a_clock


if __name__ == "__main__":
    config = load_recipe(sys.argv[1], parse_overrides(sys.argv[2:]) | {"loss.share": "auto"})
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(stages, "choose_kernel", timed("trials", stages.choose_kernel)),
        patch.object(Pretraining, "train", timed("training", Pretraining.train)),
        patch.object(FeatureMonitor, "__call__", timed("measures", FeatureMonitor.__call__)),
    ):
        run_study(config, Path(out, "run"), stop_after="pretrain")
    training = seconds["training"]
    print(f"The training took {training:.0f} s, of which the measures took {seconds['measures'] / training:.1%}.")
    print(f"With its trials it took {1 + seconds['trials'] / training:.2f} times as long.")
