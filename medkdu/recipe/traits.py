"""What sets each modality apart, as plain values. The code that reads its images is in `medkdu.images`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Traits:
    """
    Attributes:
        defaults: What a recipe starts from, where that is not a key's own default.
        own_keys: The keys that only some modalities read. In any other, a value would be ignored without a word.
        benchmark: The images are of no patients. They are scored by accuracy, on splits that are taken as published.
        multi_site: `eval.protocol=auto` always leaves sites out.
        findings: A column of 1, 0 and -1 is a finding, where -1 means uncertain.
        squeezed: A picture is squeezed to the recipe's shape, and not cut to it.
        gpu_recipe: The shipped recipe that `init` points to.
        cpu_side: The side of a picture in the recipe that `init` writes.
        demo_recipe: The shipped recipe that `demo` runs.
        demo_roots: Where the demo's cohorts lie, in the folder that its simulator fills.
        demo_keys: What the demo adds to that recipe.
    """

    axes: int
    colours: int
    defaults: dict[str, Any]
    own_keys: tuple[str, ...]
    gpu_recipe: str = ""
    demo_recipe: str = ""
    demo_roots: dict[str, str] = field(default_factory=dict)
    demo_keys: dict[str, object] = field(default_factory=dict)
    cpu_side: int = 0
    benchmark: bool = False
    multi_site: bool = False
    findings: bool = False
    squeezed: bool = False

    @property
    def has_images(self) -> bool:
        return self.axes > 0

    @property
    def is_volume(self) -> bool:
        return self.axes == 3

    @property
    def cached_dtype(self) -> str:
        return "float32" if self.is_volume else "uint8"


_PICTURE_KEYS = ("image.resize", "image.mean", "image.std", "image.bits", "data.layout")

TRAITS = {
    "mri": Traits(
        axes=3,
        colours=1,
        defaults={"augment": ["Cutout"]},
        own_keys=(
            "image.channels",
            "image.spacing",
            "image.centre",
            "image.normalise",
            "image.flatten_mm",
            "image.brain_mask",
            "image.n4",
            "image.registration",
            "image.tissues",
            "image.modulate",
            "image.smooth_mm",
            "eval.mirror_raw",
            "eval.standardise_raw",
            "eval.regions",
            "eval.atlas",
            "data.site_from_dicom",
            "data.pattern",
            "data.stack",
            "data.volumes",
            "data.orientation",
            "data.voxel_mm",
        ),
        gpu_recipe="bipolar",
        demo_recipe="demo",
        demo_roots={"data.root": "study", "pretrain_data.root": "healthy"},
        demo_keys={"eval.stack": True, "eval.label_shares": [0.15, 0.4], "eval.label_draws": 3},
        multi_site=True,
    ),
    "xray": Traits(
        axes=2,
        colours=1,
        defaults={
            "image": {"shape": 224, "mean": 0.5024, "std": 0.2898},
            "model": {"encoder": "resnet18"},
            "augment": ["RandomResizedCrop", "RandomHorizontalFlip", "RandomRotation"],
        },
        own_keys=(*_PICTURE_KEYS, "data.views"),
        gpu_recipe="chexpert",
        demo_recipe="demo-xray",
        demo_roots={"data.root": "."},
        cpu_side=96,
        findings=True,
        squeezed=True,
    ),
    "natural": Traits(
        axes=2,
        colours=3,
        defaults={
            "image": {"shape": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
            "model": {"encoder": "resnet18"},
            "augment": ["all"],
        },
        own_keys=(*_PICTURE_KEYS, "data.download", "data.classes"),
        gpu_recipe="imagenet100",
        demo_recipe="demo-natural",
        demo_roots={"data.root": "."},
        cpu_side=64,
        benchmark=True,
    ),
    "table": Traits(
        axes=0,
        colours=0,
        defaults={"prior": {"kind": "none"}, "train": {"epochs": 0}, "eval": {"features": "*"}},
        own_keys=(),
    ),
}
