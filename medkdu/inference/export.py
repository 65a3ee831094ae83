"""Writes a model or a pretrained encoder for use without medkdu: a state dict, ONNX and a model card."""

import json
import logging
import os
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from medkdu.errors import TrainingError
from medkdu.files import atomic_folder, require_new, write_json, write_text
from medkdu.images.mri.regional_volumes import names_file
from medkdu.inference.card import model_card
from medkdu.inference.loading_code import loading_code
from medkdu.model.encoder import Encoder
from medkdu.model.predictor import ENCODER, NUISANCE, Predictor, head_of
from medkdu.model.saved import ATLAS, SavedModel, TableModel, load_model_or_encoder
from medkdu.networks.encoders import encoder_of
from medkdu.networks.foreign import describe_error, unwrapped
from medkdu.networks.layout import foreign_networks
from medkdu.networks.weights import METADATA_KEY, describe_encoder

_NO_LOADING_CODE = "# The VAE is no network of MONAI's or torchvision's. Use model.onnx."
_IMAGE = "image"
_TOLERANCE = 1e-3


def export(folder: Path, out: Path, trust_code: bool = False) -> str:
    """Write the files into the new folder `out`, and return a message for the user.

    Only with `trust_code` is a user's own network or probe imported.
    """
    require_new(out, folder=True)
    model = load_model_or_encoder(folder, trust_code)
    predictor = model.predictor if isinstance(model, SavedModel | TableModel) else Predictor({})
    readers = model.readers | {ENCODER: model.network} if isinstance(model, Encoder) else {}
    outputs = {f"target_{number}": name for number, name in enumerate(predictor.probes)}
    outcome = ""
    if predictor.estimators:
        outcome = "Warning: a scikit-learn estimator is not converted, so there are no predictions in ONNX. "
        predictor, outputs = Predictor({}), {}
        readers = {name: reader for name, reader in readers.items() if name == ENCODER}
    whole = WholeModel(readers, predictor).eval()

    with atomic_folder(out.absolute()) as scratch:
        loading = ""
        if isinstance(model, Encoder):
            _write_state_dict(model, scratch / "encoder.safetensors")
            loading = _NO_LOADING_CODE if model.info.vae else loading_code(model.config)
        for file in filter(Path.exists, (model.folder / ATLAS, names_file(model.folder / ATLAS))):
            shutil.copyfile(file, scratch / file.name)
        difference = None
        try:
            if whole.input_names:
                examples = example_inputs(model, predictor, whole.input_names)
                difference = write_onnx(whole, examples, scratch / "model.onnx", list(outputs))
                outcome += f"ONNX matches PyTorch to {difference:.0e}. "
        except Exception as error:
            if not foreign_networks(whole):
                raise
            # Not every network can be traced, and its weights and card are of use all the same.
            (scratch / "model.onnx").unlink(missing_ok=True)
            outputs = {}
            outcome += f"Warning: this network cannot be converted to ONNX ({describe_error(error)}). "
        graph = {"onnx_inputs": whole.input_names, "onnx_outputs": outputs}
        write_json(scratch / "model.json", model.info.as_json() | graph)
        card = model_card(model.info, model.config, loading, whole.input_names, outputs, difference)
        write_text(scratch / "README.md", card)
    return f"{outcome}The model card says how to load each file: {out / 'README.md'}"


def _write_state_dict(model: Encoder, path: Path) -> None:
    state = unwrapped(encoder_of(model.network)).state_dict()
    # Copies, since safetensors refuses tensors that share their memory.
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    description = describe_encoder(model.config, model.info.vae, model.seen.by_the_encoder().as_text())
    save_file(tensors, path, metadata={METADATA_KEY: json.dumps(description)})


class WholeModel(nn.Module):
    """Inputs -> the encoder's features if there is an image, and for each target a value or class probabilities."""

    def __init__(self, readers: dict[str, nn.Module], predictor: Predictor) -> None:
        super().__init__()
        self.readers = nn.ModuleDict(readers)
        self.heads = nn.ModuleList()
        for probes in predictor.probes.values():
            self.heads.append(nn.ModuleDict({name: head_of(probe) for name, probe in probes.items()}))
        self.effects = nn.ModuleDict()
        for name, effect in predictor.removed.items():
            layer = nn.Linear(*effect.slopes.shape)
            layer.weight.data = torch.tensor(effect.slopes.T).float()
            layer.bias.data = torch.tensor(-effect.centre @ effect.slopes).float()
            self.effects[name] = layer
        given = [name for name in predictor.inputs if name not in readers]
        self.input_names = [*([_IMAGE] if readers else []), *given, *([NUISANCE] if predictor.removed else [])]

    def forward(self, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, given, strict=True))
        inputs |= {name: reader(inputs[_IMAGE]) for name, reader in self.readers.items()}
        outputs = [inputs[ENCODER]] if self.readers else []
        inputs |= {name: inputs[name] - effect(inputs[NUISANCE]) for name, effect in self.effects.items()}
        for heads in self.heads:
            total = torch.stack([head(inputs[name]) for name, head in heads.named_children()]).sum(0)
            outputs.append(total.softmax(1) if total.shape[1] > 1 else total)
        return tuple(outputs)


def example_inputs(model: Encoder | TableModel, predictor: Predictor, names: Sequence[str]) -> list[Tensor]:
    """Return five rows of each input, near the training mean."""
    generator = torch.Generator().manual_seed(0)
    examples = []
    for name in names:
        if name == _IMAGE and isinstance(model, Encoder):
            mean = torch.tensor(model.reference["template"])
            spread = torch.ones(())
        elif name == NUISANCE:
            mean = torch.tensor(predictor.encodings[name].means)
            spread = torch.ones(())
        else:
            probe = next(probes[name] for probes in predictor.probes.values() if name in probes)
            mean = torch.tensor(probe.mean).float()
            spread = torch.tensor(probe.scale / np.sqrt(len(probe.scale))).float()
        examples.append(mean + 0.3 * spread * torch.randn(5, *mean.shape, generator=generator))
    return examples


def write_onnx(whole: WholeModel, examples: list[Tensor], path: Path, outputs: list[str]) -> float:
    """Write the graph, and return its largest relative error on other inputs than it was traced with."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    traced = [example[:2] for example in examples]
    checked = [example[2:] for example in examples]
    batch = torch.export.Dim("batch", max=2**31)  # torch 2.7 cannot trace attention for a size without a bound
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the exporter's own internals
        torch.onnx.export(
            whole,
            (traced,),
            path,
            input_names=whole.input_names,
            output_names=[*(["features"] if whole.readers else []), *outputs],
            dynamo=True,
            dynamic_shapes=([{0: batch} for _ in traced],),
            external_data=False,
            verbose=False,
        )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    in_onnx = session.run(None, {name: each.numpy() for name, each in zip(whole.input_names, checked, strict=True)})
    with torch.no_grad():
        in_torch = [output.numpy() for output in whole(checked)]
    errors = [
        np.abs(converted - expected).max() / (np.abs(expected).max() or 1)
        for converted, expected in zip(in_onnx, in_torch, strict=True)
    ]
    difference = float(np.max(errors))
    if not difference <= _TOLERANCE:
        raise TrainingError(f"ONNX differs from PyTorch by {difference:.0e}.")
    return difference
