"""Priors: what tells the kernel which scans are alike. A new one is a file here and a line below."""

from medkdu import plugins
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.priors.atlas import AtlasPrior
from medkdu.priors.base import Prior
from medkdu.priors.columns import AttributesPrior, ColumnsPrior
from medkdu.priors.dcgan import DCGANPrior
from medkdu.priors.own import OwnPrior
from medkdu.priors.pca import PCAPrior
from medkdu.priors.precomputed import FilePrior, RunPrior
from medkdu.priors.pretrained import FrozenPrior, GloriaPrior, HubPrior
from medkdu.priors.vae import VAEPrior

PRIORS: dict[str, type[Prior]] = {
    "vae": VAEPrior,
    "dcgan": DCGANPrior,
    "pca": PCAPrior,
    "columns": ColumnsPrior,
    "attributes": AttributesPrior,
    "atlas": AtlasPrior,
    "gloria": GloriaPrior,
    "hub": HubPrior,
    "frozen": FrozenPrior,
    "file": FilePrior,
    "run": RunPrior,
}


def prior_class(kind: str) -> type[Prior]:
    """Return the class of the prior that `prior.kind` names."""
    if plugins.is_own(kind):
        return OwnPrior
    if kind not in PRIORS:
        raise InputError(
            f'prior.kind is "{kind}".{did_you_mean(kind, PRIORS)} Choose from: {listing([*PRIORS, "none"], 30)}. '
            "Or name your own as package.module:name."
        )
    return PRIORS[kind]
