"""Caches the bytecode of the modules that the engine imports, since a container cannot write to its image.

They are a small part of the libraries, all of which would take pip over a minute.
"""

import importlib
import pkgutil

import torch
from matplotlib.backends import backend_agg, backend_svg  # noqa: F401
from numba import njit

import pca_synth

for module in pkgutil.walk_packages(pca_synth.__path__, "pca_synth."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
# An optimiser and a kernel import hundreds of further modules on first use.
torch.optim.AdamW([torch.zeros(1)])
njit(lambda: 0)()
