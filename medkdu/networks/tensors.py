"""Puts a state dict that was written elsewhere into a network: all of it, or nothing."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from medkdu.errors import InputError, listing

# The layers that follow an encoder in training. Their tensors are left out.
HEADS = (
    "fc", "_fc", "head", "heads", "classifier", "class_layers.out", "last_linear", "conv_seg", "embedding",
    "hidden_representation", "head_*", "*_head", "projector", "*_projector", "predictor", "decoder", "fc_mu",
    "fc_logvar", "prototypes", "queue", "queue_ptr", "loss", "criterion",
)  # fmt: skip
# Of several copies of the encoder in one checkpoint, the first of these is the one that its method evaluates.
PREFERRED_COPIES = ("encoder", "backbone", "teacher", "target_encoder", "encoder_q", "base_encoder")

_HEAD = re.compile("(" + "|".join(re.escape(head).replace(r"\*", r"\w+") for head in HEADS) + r")(\.|$)")
# MONAI's transformer blocks have had these in some versions, whether or not they used them.
_IDLE_CROSS_ATTENTION = re.compile(r"blocks\.\d+\.(norm_)?cross_attn\.")


def is_head(name: str) -> bool:
    return bool(_HEAD.match(name))


def load_tensors(
    network: nn.Module, tensors: Mapping[str, Tensor], source: str, remedy: str, heads: Collection[str] = ()
) -> None:
    """Load the network from wherever it lies among `tensors`, or raise an InputError that ends with `remedy`.

    `heads` are further layers to leave out.
    """
    wanted = network.state_dict()
    tensors = {_densenet_name(name, wanted): tensor for name, tensor in tensors.items()}
    copies = _prefixes(tensors, wanted)
    prefix = _choose_copy(copies, source)
    given = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    uses_cross_attention = any(".cross_attn." in name for name in wanted)

    def is_idle(name: str) -> bool:
        # Older files lack the count, which only batch norm without a momentum reads.
        is_counter = name.endswith("num_batches_tracked")
        return is_counter or (not uses_cross_attention and bool(_IDLE_CROSS_ATTENTION.match(name)))

    def is_left_out(name: str) -> bool:
        if any(name.startswith(copy) and name.removeprefix(copy) in wanted for copy in copies):
            return True
        rests = [_after_shared_parents(name, copy) for copy in copies]
        return any(is_head(rest) or is_idle(rest) or rest.startswith(tuple(f"{x}." for x in heads)) for rest in rests)

    loaded = {prefix + name for name in wanted}
    faults = {
        "missing": [name for name in wanted if name not in given and not is_idle(name)],
        "not in the network": [name for name in tensors if name not in loaded and not is_left_out(name)],
        "of another shape": [
            f"{name} is {list(given[name].shape)} and not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in given and given[name].shape != tensor.shape
        ],
    }
    report = [f"{len(names)} {fault} ({listing(names, 3)})" for fault, names in faults.items() if names]
    if report:
        raise InputError(f"{source}: its tensors do not fit the encoder: {'; '.join(report)}. {remedy}")
    complete = {name: given.get(name, tensor) for name, tensor in wanted.items()}
    if broken := [name for name, tensor in complete.items() if not torch.isfinite(tensor).all()]:
        raise InputError(f"{source}: {listing(broken, 3)} is not finite. Give a checkpoint from before that happened.")
    network.load_state_dict(complete)


def _densenet_name(name: str, wanted: Collection[str]) -> str:
    """torchvision's `denselayer1.norm1` was once `denselayer1.norm.1`, and is `denselayer1.layers.norm1` in MONAI."""
    if "denselayer" not in name:
        return name
    inner = "layers." if any("denselayer1.layers." in key for key in wanted) else ""
    return re.sub(r"(denselayer\d+\.)(?:layers\.)?(norm|conv)\.?([12])\.", rf"\1{inner}\2\3.", name)


def _prefixes(tensors: Collection[str], wanted: Collection[str]) -> list[str]:
    """Return the prefixes, such as "module.encoder.", under which the most of the wanted names lie."""
    counts: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if name[start:] in wanted)
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count == most] or [""]


def _choose_copy(prefixes: list[str], source: str) -> str:
    if len(prefixes) == 1:
        return prefixes[0]
    for preferred in PREFERRED_COPIES:
        named = [prefix for prefix in prefixes if preferred in prefix.split(".")]
        prefixes = named or prefixes
        if len(prefixes) == 1:
            return prefixes[0]
    raise InputError(
        f"{source}: it holds the encoder several times, under {listing(prefixes)}. Save the one that you mean by "
        "itself, with torch.save(encoder.state_dict(), path)."
    )


def _after_shared_parents(name: str, prefix: str) -> str:
    """Return "head.weight" for "module.head.weight" beside the prefix "module.encoder."."""
    for parent in prefix.split(".")[:-1]:
        if not name.startswith(f"{parent}."):
            break
        name = name.removeprefix(f"{parent}.")
    return name
