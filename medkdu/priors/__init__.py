"""Priors: what tells the kernel which scans are alike. A new one is a file here and a line below."""

from medkdu.priors.base import Prior
from medkdu.priors.columns import ColumnsPrior
from medkdu.priors.file import FilePrior
from medkdu.priors.pca import PCAPrior
from medkdu.priors.vae import VAEPrior

PRIORS: dict[str, type[Prior]] = {
    "vae": VAEPrior,
    "columns": ColumnsPrior,
    "pca": PCAPrior,
    "file": FilePrior,
}
