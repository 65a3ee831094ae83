"""The recipe of a study on the files that `medkdu prepare` wrote."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import yaml
from nibabel.affines import apply_affine

from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import site_settings
from medkdu.recipe.schema import Config

RECIPE = "recipe.yaml"
RECORD = "prepare.json"


def recipe_for_prepared(study: Config, cohort: Cohort, example: Path) -> str:
    """Return the study's own recipe, with image keys that take each file as it is. `example` is one of them."""
    image = study.image
    names = list(image.prepared_channels)
    grid: Any = nib.load(example)
    centre = apply_affine(grid.affine, np.array(image.shape) // 2).round(3).tolist()
    recipe = study.model_dump(mode="json", exclude={"data", "pretrain_data", "image"})
    recipe["data"] = study.data.model_dump(mode="json", include={"missing", "simulated"}) | {
        "root": ".",
        "sites": cohort.data.sites,
        "columns": site_settings(cohort.data)[2].model_dump(exclude={"path"}),
        "volumes": names if len(names) > 1 else [],
        "skip_bad": study.data.skip_bad,
    }
    recipe["image"] = {
        "channels": names if len(names) > 1 else [],
        "shape": list(image.shape),
        "spacing": list(image.spacing),
        "centre": centre if image.is_registered else None,
        "normalise": "none",
    }
    header = "# The same study on the prepared files. Its model takes such files, and no raw scans.\n"
    return header + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
