"""What a researcher would write without medkdu: a linear model on voxels, on a table, or on a frozen ResNet18."""

from collections.abc import Sequence

import nibabel as nib
import numpy as np
import timm
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler


def voxels(paths: Sequence[str]) -> np.ndarray:
    """Return the z-scored voxels that most scans have brain in. The files must share one grid."""
    scans = np.stack([nib.load(path).get_fdata(dtype=np.float32).ravel() for path in paths])
    in_the_brain = (scans > 0).mean(0) > 0.5
    return StandardScaler().fit_transform(scans.T).T[:, in_the_brain]


@torch.no_grad()
def imagenet_features(pictures: Sequence[Image.Image]) -> np.ndarray:
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batches = (pictures[start : start + 32] for start in range(0, len(pictures), 32))
    return np.vstack([network(torch.stack([transform(each.convert("RGB")) for each in batch])) for batch in batches])


def predict(train: np.ndarray, truth: np.ndarray, test: np.ndarray, scoring: str | None) -> np.ndarray:
    """Return values, or with a classifier's `scoring` each class's log probability. The full PCA only saves time."""
    steps = [SimpleImputer(), StandardScaler(), PCA()]
    if scoring is None:
        return make_pipeline(*steps, RidgeCV(np.logspace(-3, 7, 21))).fit(train, truth).predict(test)
    classifier = LogisticRegressionCV(Cs=np.logspace(-5, 1, 7), cv=3, scoring=scoring, max_iter=300)
    return make_pipeline(*steps, classifier).fit(train, truth).predict_log_proba(test)
