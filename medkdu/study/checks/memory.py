"""Whether a training step fits on the GPU, which is better known before a prior has taken hours."""

import math

import torch

from medkdu.errors import InputError
from medkdu.methods import Method
from medkdu.recipe.schema import Config
from medkdu.study.start import initial_network
from medkdu.training import distributed
from medkdu.training.hardware import Hardware
from medkdu.training.memory import bytes_per_sample, recompute_activations
from medkdu.training.objectives import Objective, each_view


class _EncoderAlone(Objective):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def encode(self, views: torch.Tensor) -> torch.Tensor:
        return each_view(self.encoder, views)


def require_gpu_memory(config: Config, method: Method, hardware: Hardware) -> None:
    """Refuse a batch whose activations alone are more than the card has."""
    train = config.train
    if hardware.device.type != "cuda" or train.micro_batch == "auto" or not train.epochs or method.vae(config):
        return
    samples = math.ceil(train.batch_size / distributed.size())
    samples = min(samples, train.micro_batch or samples)
    needed = samples * activation_bytes(config, method, hardware)
    total = torch.cuda.mem_get_info(hardware.device)[1]
    if needed > total:
        raise InputError(
            f"A step on {samples} samples at once needs over {needed / 2**30:.1f} GiB, and the "
            f"{torch.cuda.get_device_name(hardware.device)} has {total / 2**30:.1f}. Add train.micro_batch=auto."
        )


def activation_bytes(config: Config, method: Method, hardware: Hardware) -> float:
    """Return what the encoder keeps of one sample's views until the backward pass."""
    objective = _EncoderAlone(method.parts(config, initial_network(config, None)).encoder)
    if config.train.checkpointing:
        recompute_activations(objective)
    with distributed.alone():  # the processes plan one after another, so no batch norm may wait for the others
        hardware.place(objective.train())
    views = torch.zeros(2, method.views or config.train.views, *config.input_shape, device=hardware.device)
    return bytes_per_sample(objective, views, hardware)
