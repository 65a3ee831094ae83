"""The keys of the encoder and its training: `model`, `loss`, `prior` and `train`."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from medkdu.plugins import is_own
from medkdu.recipe.fields import (
    AtLeastTwo,
    Names,
    Options,
    PartName,
    Section,
    as_list,
    expecting,
)

USUAL_SHARE = 0.25
_Share = Annotated[float, Field(gt=0, lt=1)]
Cells = Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list), Field(min_length=1, max_length=3)]
# The keys that say where a prior comes from, and the kinds that read each.
PRIOR_SOURCES = {
    "path": ("file", "run", "gloria", "hub", "frozen", "atlas"),
    "columns": ("columns", "file"),
    "model": ("hub", "frozen"),
    "size": ("hub", "frozen"),
    "paper_input": ("gloria",),
}


class Model(Section):
    encoder: PartName = "densenet121"
    """[The network](encoders.md#choose-a-network): built in, timm's, MONAI's or your own."""
    options: Options = Field(default_factory=dict)
    """Arguments for that network."""
    weights: str | None = None
    """Where the encoder starts: [a pretraining or run](encoders.md#pretrain-once), [a hub's model or a weights
    file](encoders.md#start-from-published-weights)."""
    freeze: str | None = None
    """The last layer that training leaves as it is."""
    stem: Literal["large", "small"] = "large"
    """`small` is a 3×3 first layer that keeps the resolution, for 32 px."""
    layers: Annotated[tuple[PositiveInt, ...], BeforeValidator(as_list)] = ()
    """The resolutions that the probes' [read-out](training.md#features-that-keep-their-location) is taken from. By
    default, the last."""
    grid: Cells = (1,)
    """The cells that each is pooled to."""
    mirror: bool = False
    """Average the features of a scan and its mirror image."""
    head_layer: PositiveInt | None = None
    """The resolution that the projection head reads. By default, the last."""
    head_grid: Cells = (1,)
    """The cells that it is pooled to."""
    head_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the head's input. Each process draws its own."""
    head_hidden: NonNegativeInt = 512
    """The projection head's hidden width. With 0 it is linear."""
    head_out: PositiveInt = 128
    """The width of its output."""

    @property
    def is_plain(self) -> bool:
        """Whether the features are the encoder's own output, and not read from its inner maps."""
        return not (self.layers or self.head_layer or self.mirror or math.prod(self.grid) > 1)


class Loss(Section):
    kernel: Literal["rbf", "laplacian", "cosine"] = "rbf"
    """The kernel on the prior."""
    sigma: Annotated[PositiveFloat | Literal["auto"], expecting('a positive number or "auto"')] = "auto"
    """The bandwidth, in the prior's units."""
    share: Annotated[_Share | Literal["auto"], expecting('a number between 0 and 1, or "auto"')] = USUAL_SHARE
    """The share of degrees of freedom that σ is solved for. Lower is a stronger kernel. With `auto`, [short
    trials](training.md#the-kernels-strength) choose it, or no kernel."""
    t: PositiveFloat = 2.0
    """The scale of squared distances between centroids."""
    ridge: PositiveFloat | None = None
    """ρ, for `kdu` and `cclk`. By default, 0.01·√batch. A fixed σ belongs with the ρ that it was chosen for."""
    temperature: PositiveFloat = 0.1
    """For the methods with a softmax, such as SimCLR and MoCo."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """Of the moving average in BYOL and MoCo."""
    queue: PositiveInt = 4096
    """MoCo v2's negatives."""
    options: Options = Field(default_factory=dict)
    """The [method's own](training.md#methods) options."""

    @model_validator(mode="after")
    def _auto_share_can_set_sigma(self) -> Self:
        if self.share == "auto" and (self.sigma != "auto" or self.kernel == "cosine"):
            raise ValueError("share=auto chooses σ. Set loss.sigma=auto, and loss.kernel to rbf or laplacian.")
        return self


class Prior(Section):
    kind: PartName = "vae"
    """One of the [priors](training.md#priors), [your own](extending.md#a-prior), or `none`."""
    options: Options = Field(default_factory=dict)
    """Arguments for a prior of your own."""
    columns: Names = ()
    """The table's columns for `columns`, or a choice of a features table's."""
    path: Path | None = None
    """The features file, run folder, GLoRIA checkpoint, model folder or atlas."""
    model: str | None = None
    """The name of a timm or Hugging Face model."""
    size: Annotated[int, Field(ge=16, le=2048)] | None = None
    """The side in pixels that whole pictures are squeezed to for it. By default the model's own, or for `frozen` the
    encoder's."""
    paper_input: bool = False
    """Give [GLoRIA](paper.md#where-medkdu-differs) the input that the paper's code gives it, not its own."""
    network: Literal["convnet", "resnet18"] = "convnet"
    """The VAE's network."""
    dim: PositiveInt = 64
    """The size of the VAE's code, or the number of principal or whitened components."""
    standardise: bool | None = None
    """Scale each feature to unit variance on the training scans. By default, measurements and no embeddings."""
    whiten: bool = False
    """Decorrelate the features, and keep the `prior.dim` strongest directions."""
    remove: Names = ()
    """Nuisance variables to regress out: `site`, `bits`, or columns."""
    with_columns: Names = ()
    """Columns to set beside the prior."""
    column_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Their share of its variance."""
    sees_bits: bool = True
    """Whether a learned prior is given the RandBits channels."""
    supervised: bool = False
    """Allow a prior that contains a target. Its scores are marked."""
    beta: NonNegativeFloat = 1.0
    """The VAE's KL weight."""
    epochs: PositiveInt | None = None
    """For the VAE and the DCGAN. By default, as in `train`."""
    batch_size: AtLeastTwo | None = None
    """For the VAE and the DCGAN. By default, as in `train`."""
    lr: PositiveFloat | None = None
    """By default 1e-3 for the VAE, and 2e-4 for the DCGAN."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """The VAE's optimiser."""

    @property
    def is_none(self) -> bool:
        return self.kind == "none"

    @model_validator(mode="after")
    def _has_its_source(self) -> Self:
        if self.options and not is_own(self.kind) and not self.is_none:
            raise ValueError(f"kind={self.kind} would ignore prior.options, which are for a prior of your own.")
        for key, kinds in PRIOR_SOURCES.items():
            if getattr(self, key) and self.kind not in kinds and not self.is_none:
                raise ValueError(f"kind={self.kind} would ignore prior.{key}. Add prior.kind={kinds[0]}, or unset it.")
        return self


class Train(Section):
    epochs: NonNegativeInt = 50
    """Passes over the training scans. With 0, `model.weights` are scored frozen."""
    batch_size: AtLeastTwo = 64
    """Samples that one loss is taken over, across all processes."""
    micro_batch: Annotated[AtLeastTwo | Literal["auto"] | None, expecting('a number from 2 up, or "auto"')] = None
    """Samples that one process encodes at once, or `auto`. See [Hardware](hardware.md#memory)."""
    checkpointing: bool = False
    """Always recompute activations in the backward pass. `micro_batch=auto` does so where it helps."""
    compile: Annotated[bool | Literal["auto", "cudagraphs"], expecting('true, false, "auto" or "cudagraphs"')] = "auto"
    """Use `torch.compile`. With `auto`, a training of two hours or more does if that is [faster](hardware.md#speed)."""
    cpu_patches: bool = True
    """Use the [faster layers](hardware.md#speed) in medkdu's own networks, on a GPU too."""
    tensorboard: bool = False
    """Log every step to `tensorboard/` beside each checkpoint. It needs `pip install tensorboard`."""
    save_minutes: NonNegativeFloat = 15.0
    """The minutes between checkpoints within an epoch."""
    views: PositiveInt = 2
    """Views of each sample."""
    pair_sites: bool = False
    """Batch each scan with a like one from another site."""
    optimizer: Literal["adam", "adamw", "sgd", "lars"] = "adam"
    """`adamw` and `lars` do not decay biases and norms."""
    lr: PositiveFloat = 1e-4
    """The learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """For Adam it is β₁. Another optimiser does not inherit `momentum: 0` from an SGD recipe."""
    schedule: Literal["constant", "step", "cosine"] = "constant"
    """How the learning rate falls."""
    warmup_epochs: NonNegativeInt = 0
    """A linear rise before the schedule."""
    step_epochs: PositiveInt = 10
    """For `step`: the epochs between two falls."""
    step_factor: PositiveFloat = 0.9
    """For `step`: what the rate is multiplied by."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` takes [what the device has](hardware.md#speed)."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`auto` is CUDA, then MPS, then the CPU. Or `cpu`, `mps`, `cuda`, `cuda:N`."""
    workers: NonNegativeInt | None = None
    """Loader processes. They change no result. By default up to 8 on CUDA, and else none."""
