"""Bad input is reported within seconds only while the packages that check it import no slow library."""

import subprocess
import sys

SLOW = "bs4 h5py matplotlib monai nilearn openpyxl pyreadstat scipy.stats sklearn torchio torchvision xlrd"
PROGRAM = """
import importlib, pkgutil, sys
for package in map(importlib.import_module, ["medkdu.data", "medkdu.evaluation"]):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
print(*sys.modules)
"""


def test_data_and_evaluation_import_no_slow_library():
    loaded = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout.split()
    assert {"medkdu.data.tables.reader", "medkdu.evaluation.probes"} <= set(loaded)
    assert [name for name in SLOW.split() if name in loaded] == []
