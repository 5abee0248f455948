"""Grids, volumes, displacement fields and the kernels that resample them."""
