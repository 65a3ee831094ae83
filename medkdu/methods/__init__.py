"""Ways to train an encoder. A new one is a file here, and a line in `METHODS`."""

import re

from medkdu import plugins
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.evaluation.model_ids import BASELINES, SELECTED, STACK
from medkdu.methods import cmc, contrastive, debiased, distillation, genesis, momentum, supervised, vae
from medkdu.methods.base import Method
from medkdu.methods.frozen import FROZEN
from medkdu.recipe.schema import Config

METHODS = {
    method.name: method
    for method in (
        contrastive.KDU,
        contrastive.DU,
        contrastive.SIMCLR,
        contrastive.Y_AWARE,
        contrastive.EXP_WEIGHTED,
        contrastive.CCLK,
        distillation.DISTILL,
        momentum.BYOL,
        momentum.MOCO_V2,
        momentum.MOCO_V3,
        genesis.GENESIS,
        supervised.SUPERVISED,
        vae.VAE,
        debiased.DEBIASED,
        contrastive.ALIGN_UNIFORM,
        momentum.IFM,
        cmc.CMC,
    )
}


def method_of(config: Config) -> Method:
    """Return the method that a recipe trains by. A user's own is imported."""
    if not plugins.is_own(config.method) and config.method not in METHODS:
        raise InputError(
            f'method is "{config.method}".{did_you_mean(config.method, METHODS)} Choose from: {listing(METHODS, 30)}. '
            "Or name your own as package.module:name."
        )
    if not config.train.epochs:
        return FROZEN
    return METHODS.get(config.method) or _own_method(config.method)


def _own_method(name: str) -> Method:
    method = plugins.resolve(name, "method")
    if not isinstance(method, Method):
        raise InputError(f"method={name} is no medkdu.Method. Make one with medkdu.Method.from_loss(name, loss).")
    taken = {*METHODS, *(model.base for model in (*BASELINES, STACK, SELECTED)), "dcgan", "encoder"}
    if method.name in taken or not re.fullmatch(r"[a-z][a-z0-9_]*", method.name):
        raise InputError(
            f'method={name} is called "{method.name}". Give it a name of small letters, digits and underscores that '
            "none of medkdu's models has."
        )
    return method
