"""The rules by which `medkdu init` chooses a recipe. docs/results.md has the evidence for them.

A rule holds in some situations, and then sets keys, each with its reason. A later rule overrules an earlier one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from medkdu.commands.init.measure import Counts, Images
from medkdu.recipe.schema import flatten
from medkdu.recipe.yaml_files import find_yaml, read_yaml

WEIGHTS = "timm/resnet18.a1_in1k"
# Best first.
PRIOR_MODELS = ("timm/vit_small_patch14_dinov2.lvd142m", WEIGHTS)
MINUTES_ON_A_CPU = 15
MINUTES_ON_A_GPU = 720

# A picture's side in pixels, which DINOv2's patches of 14 divide, and a volume's number of voxels. Least first.
_SIDES = (56, 70, 84, 98, 112, 140, 168, 224)
_VOXELS = (10_000, 26_000, 77_000, 182_000)
_USUAL_SIDE = 112
_USUAL_VOXELS = 77_000
_SCANS_FOR_THE_PAPER = 2000
# Larger pictures and a longer training from given weights gave worse features where labels were few.
_LABELS_FOR_DETAIL = 10_000
_PICTURES_TO_ADAPT_WEIGHTS = 12_000
_MANY_FOLDS = 8
# A box that holds the template's brain.
_BRAIN_MM = (160, 192, 160)
_SIDE_MULTIPLE = 4


@dataclass(frozen=True)
class Situation:
    """All that a rule may go by.

    Attributes:
        only_age_and_sex: There is no other target.
        has_covariates: The table has age or sex, and neither is a target.
        weights, prior_model: The hub's models that this machine can get.
        size: One of `sizes`, which the time decides. None stands for the paper's recipe.
    """

    images: Images
    counts: Counts
    has_gpu: bool
    only_age_and_sex: bool = False
    has_covariates: bool = False
    weights: str | None = None
    prior_model: str | None = None
    size: int | None = None

    @property
    def sizes(self) -> list[int | None]:
        """The sizes to choose from, cheapest first."""
        sizes: list[int | None] = list(_VOXELS if volumes(self) else _SIDES)
        return [*sizes, None] if self.has_gpu and self.counts.scans >= _SCANS_FOR_THE_PAPER else sizes

    @property
    def usual_size(self) -> int | None:
        """The size for a study that cannot be timed."""
        if None in self.sizes:
            return None
        return _USUAL_VOXELS if volumes(self) else _USUAL_SIDE

    @property
    def epochs(self) -> range:
        """From the fewest epochs that this size is worth, to the most that are likely to gain anything."""
        if as_in_the_paper(self):
            most = int(_paper(self)["train.epochs"])
            return range(most // 10, most + 1)
        if self.weights:
            most = max(3, math.ceil(_PICTURES_TO_ADAPT_WEIGHTS / self.counts.scans))
            return range(3 if radiographs(self) else 1, min(most, 100) + 1)
        return range(10, 101)


class Choice(NamedTuple):
    """A key's value, or a function that gives it for a situation, and why."""

    value: Any
    reason: str


def with_images(case: Situation) -> bool:
    return case.images.kind != "table"


def of_kind(*kinds: str) -> Callable[[Situation], bool]:
    return lambda case: case.images.kind in kinds


t1_weighted = of_kind("heads", "brains")
volumes = of_kind("heads", "brains", "maps", "volumes")
pictures = of_kind("radiographs", "photographs")
radiographs = of_kind("radiographs")
photographs = of_kind("photographs")


def labelled(case: Situation) -> bool:
    return case.counts.labels > 0


def modulated(case: Situation) -> bool:
    """Return whether the maps hold volumes, at the places that an atlas knows."""
    is_native = case.images.kind == "heads" or (case.images.kind == "brains" and not case.images.in_template)
    return is_native or (case.images.kind == "maps" and case.images.in_template)


def as_in_the_paper(case: Situation) -> bool:
    return with_images(case) and case.size is None


def small_study(case: Situation) -> bool:
    return with_images(case) and case.size is not None


def with_weights(case: Situation) -> bool:
    return case.weights is not None


def without_weights(case: Situation) -> bool:
    return case.weights is None


def _spacing(case: Situation) -> float:
    """Return the voxel size at which the scans fit into `size` voxels, or their own if that is larger."""
    assert case.size is not None
    affordable = (np.prod(_extent(case)) / case.size) ** (1 / 3)
    # Tissue maps gain nothing from a grid that is barely finer than the usual one, and cost a new preparation.
    own = np.ceil(case.images.voxel_mm - 0.05) if t1_weighted(case) else case.images.voxel_mm
    return max(0.1, round(float(max(own, affordable)), 1))


def _extent(case: Situation) -> tuple[float, ...]:
    return _BRAIN_MM if t1_weighted(case) else case.images.extent


def _grid(case: Situation) -> list[int]:
    # Sides are rounded up to a multiple, unless they are only just past one.
    multiples = np.ceil(np.divide(_extent(case), _spacing(case) * _SIDE_MULTIPLE) - 0.1).clip(min=2)
    return (multiples * _SIDE_MULTIPLE).astype(int).tolist()


def _cells(case: Situation) -> list[int]:
    """Return about 1,200 cells of four voxels a side or more. Thousands of scans get 150, to keep the probes quick."""
    most = 150 if case.counts.scans >= _SCANS_FOR_THE_PAPER else 1200
    side = max(4, (np.prod(_grid(case)) / most) ** (1 / 3))
    return [max(1, round(voxels / side)) for voxels in _grid(case)]


def _side(case: Situation) -> int:
    """Return the encoder's side. Given weights were trained on larger pictures, and gain from an enlarged one."""
    assert case.size is not None
    largest = max(32, min(case.images.extent) * (2 if case.weights else 1))
    if case.weights and case.counts.labels < _LABELS_FOR_DETAIL:
        largest = min(largest, _USUAL_SIDE)
    return int(min(case.size, largest))


def _paper_recipe(case: Situation) -> str:
    if photographs(case):
        return "cifar10" if min(case.images.extent) <= 64 else "imagenet100"
    return "chexpert" if radiographs(case) else "bipolar"


def _paper(case: Situation) -> dict[str, Any]:
    """Return the keys of the paper's recipe that say how the encoder is trained."""
    recipe = read_yaml(find_yaml(_paper_recipe(case), "configs"))
    keys = dict(flatten({section: recipe[section] for section in ("image", "augment", "model", "loss", "train")}))
    if volumes(case):  # its centre and intensities are those of CAT12's maps, and follow from the rules above
        del keys["image.centre"], keys["image.normalise"]
    return keys


_SCAN_VIEWS = [{"Blur": {"amount": 0.25}}, "Mirror", {"Shift": {"voxels": 1}}]
_FILM_VIEWS = [{"RandomResizedCrop": {"scale": [0.3, 1]}}, "RandomHorizontalFlip", {"RandomRotation": {"degrees": 15}}]
_PHOTO_VIEWS = [{"RandomResizedCrop": {"scale": [0.3, 1]}}, "RandomHorizontalFlip"]

# Where all of its conditions hold, a rule sets its keys.
RULES: list[tuple[list[Callable[[Situation], bool]], dict[str, Choice]]] = [
    # Preprocessing
    ([t1_weighted], {
        "image.brain_mask": Choice(True, "the scans are T1-weighted, and only the brain counts"),
        "image.registration": Choice("deformable", "a voxel is then the same place in every brain"),
        "image.tissues": Choice(["gm", "wm", "csf"], "tissue maps differ less between scanners than intensities do"),
        "image.smooth_mm": Choice(5, "it evens out what the registration leaves"),
        "image.normalise": Choice("none", "the maps' values are the signal"),
        "image.modulate": Choice(False, "the brains lie in MNI space already, and may have lost their own size"),
    }),
    ([t1_weighted, modulated], {
        "image.modulate": Choice(True, "the maps then keep each person's own volumes"),
    }),
    ([of_kind("heads")], {
        "image.n4": Choice(True, "the scans have skulls, so they still have the scanner's shading"),
    }),
    ([of_kind("brains")], {
        "image.flatten_mm": Choice(8.4, "it takes out what is left of the scanner's shading"),
    }),
    ([t1_weighted, as_in_the_paper], {
        "image.tissues": Choice(["gm"], "the paper trains on grey matter alone"),
    }),
    ([of_kind("maps")], {
        "image.normalise": Choice("none", "these are finished tissue maps, so they are left as they are"),
    }),
    ([of_kind("volumes")], {
        "image.normalise": Choice("zscore", "these are no T1-weighted brains, so no tissue maps can be made of them"),
    }),
    ([of_kind("maps", "volumes"), lambda case: case.images.in_template], {
        "image.centre": Choice([0, -18, 18], "the scans lie in MNI space, and this is its middle"),
    }),
    # The encoder of volumes
    ([small_study, volumes], {
        "image.shape": Choice(_grid, "toward right, anterior and superior; it takes in a whole scan"),
        "image.spacing": Choice(_spacing, "in mm; as fine as the scans and the time allow"),
        "augment": Choice(_SCAN_VIEWS, "mild changes, since a crop or a cut can remove what matters"),
        "model.encoder": Choice("convnet", "a large network needs a GPU and thousands of scans"),
        "model.options": Choice({"width": 32}, "fewer filters give worse features"),
        "model.layers": Choice([3], "deep enough to have learned, and it still tells places apart"),
        "model.grid": Choice(4, "global pooling would lose where in the brain something is"),
        "model.head_layer": Choice(3, "deeper layers would learn the scans by heart"),
        "model.head_grid": Choice([1, 2, 2], "the loss then sees roughly where things are"),
        "model.head_out": Choice(32, "a larger head would learn in the encoder's place"),
        "train.batch_size": Choice(32, "several steps an epoch, even with few scans"),
    }),
    ([small_study, volumes, labelled], {
        "model.layers": Choice([1], "the probes do best on the first layer's local patterns"),
        "model.grid": Choice(_cells, "global pooling would lose where in the brain something is"),
    }),
    ([small_study, t1_weighted, labelled, lambda case: case.only_age_and_sex], {
        "model.mirror": Choice(True, "age and sex show on both sides; turn it off for a target that may not"),
    }),
    # The encoder of pictures
    ([small_study, pictures], {
        "image.shape": Choice(_side, "in pixels; as large as the pictures, {labels:,} labels and the time are worth"),
        "model.head_layer": Choice(4, "ResNet18's third stage, whose features serve better than its last one's"),
        "train.batch_size": Choice(128, "enough pictures for the kernel to find alike ones"),
    }),
    ([small_study, radiographs], {
        "augment": Choice(_FILM_VIEWS, "crops and small turns, which leave a finding visible"),
    }),
    ([small_study, radiographs, with_weights], {
        "model.grid": Choice(2, "the probes then know the upper lungs from the lower"),
        "model.mirror": Choice(True, "the mean of a film and its mirror image is less noisy"),
    }),
    ([small_study, photographs], {
        "augment": Choice(_PHOTO_VIEWS, "no change of colour, which would hide what the prior goes by"),
    }),
    ([small_study, pictures, without_weights], {
        "model.grid": Choice(2, "the hub cannot be reached, and a network from scratch gains from keeping places"),
    }),
    # Training
    ([small_study], {
        "model.head_hidden": Choice(0, "with a linear head, the encoder itself has to learn"),
        "loss.share": Choice(0.7, "a weak prior should only nudge the encoder; lower lets it count for more"),
        "train.optimizer": Choice("adamw", "it learns in few steps"),
        "train.lr": Choice(0.002, "for a small network from scratch"),
        "train.weight_decay": Choice(0.01, "AdamW's usual decay"),
        "train.schedule": Choice("cosine", "the rate falls to nothing, however long the training"),
    }),
    ([small_study, with_weights], {
        "model.weights": Choice(lambda case: case.weights, "ImageNet's weights beat a short training from scratch"),
        "model.freeze": Choice("layer2", "edges and textures need no training, which saves most of the time"),
        "train.lr": Choice(0.001, "for weights that are trained already"),
    }),
    # The prior
    ([small_study], {
        "prior.kind": Choice("pca", "principal components of the scans need no download and no labels"),
    }),
    ([as_in_the_paper], {
        "prior.kind": Choice("vae", "the paper's prior for scans that no published model suits"),
        "prior.dim": Choice(128, "as in the shipped recipe bipolar"),
        "prior.lr": Choice(0.0003, "as in the shipped recipe bipolar"),
    }),
    ([with_images, lambda case: case.prior_model is not None], {
        "prior.kind": Choice("frozen", "a published model says which pictures are alike, and joins the stack too"),
        "prior.model": Choice(lambda case: case.prior_model, "the best small one that could be downloaded"),
        "prior.size": Choice(lambda case: case.size or 224, "in pixels; enlarged as far as the time allows"),
        "loss.share": Choice(0.25, "a strong prior should count for much; higher weakens it"),
    }),
    ([with_images, lambda case: case.prior_model is None and case.counts.sites > 2], {
        "prior.remove": Choice(["site"], "or the kernel would teach the encoder the {sites} scanners"),
    }),
    ([as_in_the_paper], {
        "loss.sigma": Choice("auto", "the paper's value belongs to the paper's own prior"),
        "train.micro_batch": Choice("auto", "the batch is split if it does not fit on the card"),
    }),
    ([as_in_the_paper, pictures, labelled], {
        "select.method": Choice(["kdu", "distill"], "from scratch, copying the prior can beat the kernel"),
    }),
    # Scoring
    ([with_images, labelled], {
        "eval.save": Choice("stack", "the training scans decide what each model counts for"),
    }),
    ([small_study, labelled], {
        "eval.standardise": Choice(False, "a feature that hardly varies is noise, and should stay small"),
    }),
    ([modulated, labelled], {
        "eval.regions": Choice(True, "the volumes of regions join the stack"),
    }),
    ([of_kind("heads", "brains", "maps"), labelled], {
        "eval.standardise_raw": Choice(True, "the linear model then looks beyond the ventricles' edges"),
    }),
    ([t1_weighted, labelled], {
        "eval.mirror_raw": Choice(True, "averaging the hemispheres halves the noise"),
    }),
    ([small_study, labelled, lambda case: case.counts.folds > _MANY_FOLDS], {
        "eval.folds": Choice(5, "sites are held out in groups, or {folds} folds would each need a training"),
    }),
    ([of_kind("heads", "brains", "maps", "table"), labelled, lambda case: case.has_covariates], {
        "eval.with_covariates": Choice(True, "it shows what the model adds to the covariates"),
    }),
]  # fmt: skip


def choose(case: Situation) -> dict[str, Choice]:
    """Return the value and the reason of each key, but for `train.epochs`."""
    chosen: dict[str, Choice] = {}
    if as_in_the_paper(case):
        reason = f"as in the paper, since there are a GPU and {{scans:,}} scans (recipe {_paper_recipe(case)})"
        chosen = {key: Choice(value, reason) for key, value in _paper(case).items()}
    for conditions, choices in RULES:
        if all(holds(case) for holds in conditions):
            chosen |= choices
    return {
        key: Choice(value(case) if callable(value) else value, reason.format(**vars(case.counts)))
        for key, (value, reason) in chosen.items()
    }
