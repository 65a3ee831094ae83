"""Writes a model or a pretrained encoder for use without medkdu: a state dict, ONNX and a model card."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from medkdu.files import atomic_folder, read_json, require_new, write_json, write_text
from medkdu.inference.card import model_card
from medkdu.inference.loading_code import loading_code
from medkdu.inference.onnx_graph import Whole, example_inputs, write_onnx
from medkdu.networks.foreign import unwrapped
from medkdu.networks.layout import foreign_networks
from medkdu.networks.libraries import describe_error
from medkdu.networks.readout import encoder_of
from medkdu.networks.weight_files import METADATA_KEY, describe_encoder
from medkdu.study.encoder import Encoder
from medkdu.study.predictor import ENCODER, Predictor
from medkdu.study.saved import ATLAS, SavedModel, TableModel, load_model

_NO_LOADING_CODE = "# The VAE is no network of MONAI's or torchvision's. Use model.onnx."


def export(folder: Path, out: Path, trust_code: bool = False) -> str:
    """Return a message for the user. Only with `trust_code` is a user's own network or probe imported."""
    require_new(out, folder=True)
    model = _load(folder, trust_code)
    predictor = model.predictor if isinstance(model, SavedModel | TableModel) else Predictor({})
    readers = model.readers | {ENCODER: model.network} if isinstance(model, Encoder) else {}
    outputs = {f"target_{number}": name for number, name in enumerate(predictor.probes)}
    outcome = ""
    if predictor.estimators:
        outcome = "Warning: a scikit-learn estimator is not converted, so there are no predictions in ONNX. "
        predictor, outputs = Predictor({}), {}
        readers = {name: reader for name, reader in readers.items() if name == ENCODER}
    whole = Whole(readers, predictor).eval()

    with atomic_folder(out.absolute()) as scratch:
        loading = ""
        if isinstance(model, Encoder):
            _write_state_dict(model, scratch / "encoder.safetensors")
            loading = _NO_LOADING_CODE if model.about["vae"] else loading_code(model.config)
        if (model.folder / ATLAS).exists():
            shutil.copyfile(model.folder / ATLAS, scratch / ATLAS)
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
        about = model.about | {"onnx_inputs": whole.input_names, "onnx_outputs": outputs}
        write_json(scratch / "model.json", about)
        write_text(scratch / "README.md", model_card(about, model.config, loading, outputs, difference))
    return f"{outcome}The model card says how to load each file: {out / 'README.md'}"


def _load(folder: Path, trust_code: bool) -> Encoder | TableModel:
    described = [path for path in (folder / "model/model.json", folder / "model.json") if path.expanduser().is_file()]
    if described and "targets" in read_json(described[0].expanduser()):
        return load_model(folder, trust_code)
    return Encoder.load(folder, trust_code)


def _write_state_dict(model: Encoder, path: Path) -> None:
    state = unwrapped(encoder_of(model.network)).state_dict()
    # Copies, since safetensors refuses tensors that share their memory.
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
    description = describe_encoder(model.config, model.about["vae"], model.seen.by_the_encoder().as_text())
    save_file(tensors, path, metadata={METADATA_KEY: json.dumps(description)})
