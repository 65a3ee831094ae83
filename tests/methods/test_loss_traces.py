"""Each method's losses over three epochs, which a change to the code's structure must leave as they are.

After a deliberate change to an objective, raise its revision, and run this file with python to write them anew.
"""

import csv
import json
import tempfile
from pathlib import Path

import pytest
from stripes import write_stripes
from support import TINY, command, write_cohort

from medkdu.methods import METHODS

TRACES = Path(__file__).with_name("loss_traces.json")
# Adam's first steps follow the sign of each gradient, and would turn rounding into a different trace on another CPU.
SGD = "train.optimizer=sgd train.lr=0.002 prior.optimizer=sgd prior.lr=1e-3"
KEYS = f"{SGD} train.epochs=3 prior.kind=pca loss.queue=12"
IN_COLOUR = "modality=natural image.spacing=1.5 image.shape=16 eval.targets=label train.batch_size=128"


def trace(root, out, method):
    extra = ["model.options.width=16", "--fold", 0]
    if method == "cmc":  # which needs several channels
        root = write_stripes(out / "data", coloured=True)
        extra = ["model.options.width=32", *IN_COLOUR.split()]
    words = [TINY, f"data.root={root}", f"method={method}", *KEYS.split(), *extra, "--out", out / "run"]
    assert command("pretrain", *words) == 0
    (log,) = out.glob("run/fits/*/*/metrics.csv")
    return [float(row["loss"]) for row in csv.DictReader(log.read_text().splitlines())]


@pytest.mark.parametrize("method", METHODS)
def test_a_method_gives_its_recorded_losses(clean_root, tmp_path, method):
    expected = json.loads(TRACES.read_text())[method]
    assert trace(clean_root, tmp_path, method) == pytest.approx(expected, rel=5e-3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = write_cohort(Path(scratch, "data"))
        traces = {method: trace(root, Path(scratch, method), method) for method in METHODS}
    TRACES.write_text(json.dumps(traces, indent=1) + "\n")
