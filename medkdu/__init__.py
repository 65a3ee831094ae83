"""Pretrain image encoders with Kernel Decoupled Uniformity, and score them on unseen hospitals.

The names below are the whole public interface. Submodules are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medkdu.errors import InputError, TrainingError

if TYPE_CHECKING:
    from medkdu.api import (
        bench,
        calibrate,
        check,
        compare,
        demo,
        diagnose,
        doctor,
        embed,
        evaluate,
        explain,
        export,
        features,
        init,
        predict,
        prepare,
        pretrain,
        prior,
        report,
        run,
        status,
        submit,
        validate,
    )
    from medkdu.data.tables.reader import read_table
    from medkdu.images.modalities import read_image
    from medkdu.inference.estimators import Embedder, LeaveSiteOut
    from medkdu.inference.torch_encoder import load_encoder
    from medkdu.losses.uniformity import DecoupledUniformity, KernelDecoupledUniformity
    from medkdu.methods.base import Method
    from medkdu.training.objectives import Objective

__version__ = "0.1.0"

__all__ = [
    "DecoupledUniformity",
    "Embedder",
    "InputError",
    "KernelDecoupledUniformity",
    "LeaveSiteOut",
    "Method",
    "Objective",
    "TrainingError",
    "bench",
    "calibrate",
    "check",
    "compare",
    "demo",
    "diagnose",
    "doctor",
    "embed",
    "evaluate",
    "explain",
    "export",
    "features",
    "init",
    "load_encoder",
    "predict",
    "prepare",
    "pretrain",
    "prior",
    "read_image",
    "read_table",
    "report",
    "run",
    "status",
    "submit",
    "validate",
]

# Imported on first use, so that `--help` needs no torch and the loss needs nothing else.
# A name that is not listed here is a command's function, from medkdu.api.
_HOMES = {
    "DecoupledUniformity": "medkdu.losses.uniformity",
    "KernelDecoupledUniformity": "medkdu.losses.uniformity",
    "Embedder": "medkdu.inference.estimators",
    "LeaveSiteOut": "medkdu.inference.estimators",
    "load_encoder": "medkdu.inference.torch_encoder",
    "read_image": "medkdu.images.modalities",
    "read_table": "medkdu.data.tables.reader",
    "Method": "medkdu.methods.base",
    "Objective": "medkdu.training.objectives",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'medkdu' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "medkdu.api")), name)
