"""The threads of NumPy's matrix products."""

import ctypes
from importlib import import_module

_SETTERS = ("scipy_openblas_set_num_threads64_", "openblas_set_num_threads64_", "openblas_set_num_threads")


def use_one_blas_thread() -> None:
    """A server's products are small, and after each OpenBLAS's threads spin on every core. Others are left alone."""
    linked = ctypes.CDLL(import_module("numpy.linalg._umath_linalg").__file__)
    for name in _SETTERS:
        if hasattr(linked, name):
            getattr(linked, name)(1)
