"""Simulated chest radiographs, in CheXpert's layout: ellipses and ribs, with five findings drawn in."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import expit

from medkdu.console import progress

FINDINGS = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")
_PATIENTS = {"train": 500, "valid": 200}


def radiograph(random: np.random.Generator, has: np.ndarray, size: int) -> np.ndarray:
    """Draw a (size, size) uint8 image. `has` says which of `FINDINGS` it shows."""
    atelectasis, cardiomegaly, consolidation, edema, effusion = has * random.uniform(0.4, 1, len(has))
    zoom = random.uniform(0.9, 1.1)
    shift = random.normal(0, 0.04, (2, 1, 1))
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j] * zoom + shift
    side = random.choice([-0.4, 0.4], 2)

    def ellipse(across: float, down: float, width: float, height: float, sharpness: float = 12) -> np.ndarray:
        return expit(sharpness * (1 - np.hypot((x - across) / width, (y - down) / height)))

    lungs = (ellipse(-0.4, 0, 0.32, 0.75) + ellipse(0.4, 0, 0.32, 0.75)) * expit(25 * (0.6 - 0.45 * effusion - y))
    lungs *= 1 - ellipse(0.1, 0.3, 0.26 + 0.25 * cardiomegaly + random.normal(0, 0.03), 0.3)
    lungs *= 1 - consolidation * ellipse(side[0], random.uniform(-0.45, 0), 0.2, 0.2, 5)
    lungs *= 1 - atelectasis * ellipse(side[1], random.uniform(-0.2, 0.1), 0.3, 0.05, 5)
    lungs *= 1 - 0.7 * edema * ellipse(0, -0.05, 0.55, 0.45, 4) * random.uniform(0.3, 1.3, x.shape)
    ribs = 0.04 * np.sin(28 * (y - 0.4 * x**2) + random.uniform(0, 6))
    image = ellipse(0, 0.2, 0.92, 1.3) * (0.75 + ribs - 0.5 * lungs)
    image = image.clip(0) ** random.uniform(0.8, 1.25) + random.normal(0, 0.02, x.shape)
    return np.rint(255 * image.clip(0, 1)).astype(np.uint8)


def write_demo(folder: Path) -> None:
    """Write the images, `train.csv` and `valid.csv`.

    The columns `Report 1` to `Report 5` stand for features of a written report: the findings, mixed and noisy.
    """
    random = np.random.default_rng(0)
    mixing = np.linalg.qr(random.standard_normal((5, 5)))[0]
    numbers = itertools.count(1)
    with progress("Simulating radiographs", sum(_PATIENTS.values())) as advance:
        for split, patients in _PATIENTS.items():
            rows = []
            for patient in itertools.islice(numbers, patients):
                person = {"Sex": random.choice(["Female", "Male"]), "Age": random.integers(20, 90)}
                has_second_study = random.integers(2) and split == "train"
                for study in (1, 2) if has_second_study else (1,):
                    has = random.random(len(FINDINGS)) < 0.3
                    path = f"{split}/patient{patient:05d}/study{study}/view1_frontal.jpg"
                    (folder / path).parent.mkdir(parents=True)
                    Image.fromarray(radiograph(random, has, 96)).save(folder / path, quality=90)
                    labels = has.astype(float)
                    if split == "train":
                        labels = np.select([random.random(5) < 0.1, random.random(5) < 0.2], [-1, np.nan], labels)
                    report = (has + random.normal(0, 0.3, 5)) @ mixing
                    rows.append(
                        {"Path": path, **person, "Frontal/Lateral": "Frontal", "AP/PA": "PA", "simulated": "yes"}
                        | dict(zip(FINDINGS, labels, strict=True))
                        | {f"Report {at}": round(value, 3) for at, value in enumerate(report, start=1)}
                    )
                advance("")
            pd.DataFrame(rows).to_csv(folder / f"{split}.csv", index=False)
