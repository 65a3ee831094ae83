"""A few scans with their augmented views, for the private check.html."""

import numpy as np

from medkdu.reports import canvas
from medkdu.reports.figures import training
from medkdu.study.plan import Plan
from medkdu.training.batches import Batches

_MOST_SITES_PICTURED = 6


def sample_views(plan: Plan) -> str | None:
    """Return the picture as a data URI, if the study has images."""
    if not plan.scans.has_images:
        return None
    with canvas.styled(canvas.FOR_A_COLUMN):
        return canvas.data_uri(canvas.saved(training.views(_views(plan)), "png", dpi=260), "image/png")


def _views(plan: Plan) -> dict[str, list[np.ndarray]]:
    """Site -> its first scan, then two views of it. Where there is one site, a few scans by number."""
    sites, first = np.unique(plan.cohort.sites, return_index=True)
    names = sites.tolist()
    if len(sites) == 1:
        first = np.unique(np.linspace(0, len(plan.cohort) - 1, 4).astype(int))
        names = [f"scan {row + 1}" for row in first]
    scans = plan.scans.without_bits()
    batches = Batches(scans, 2, plan.config.seed, 2, plan.training.augmentation)
    pictures = {}
    for name, row in zip(names, first[:_MOST_SITES_PICTURED], strict=False):
        scan = scans[row].numpy()
        views = batches.draw(0, [row])[0].numpy()
        pictures[name] = [plan.modality.picture(image, scan) for image in (scan, *views)]
    return pictures
