import ctypes

import pytest
from numpy.linalg import _umath_linalg

from pflash.runtime.blas import use_one_blas_thread


def test_openblas_is_left_with_one_thread():
    linked = ctypes.CDLL(_umath_linalg.__file__)
    if not hasattr(linked, "scipy_openblas_get_num_threads64_"):
        pytest.skip("needs the OpenBLAS of NumPy 2's wheels")
    linked.scipy_openblas_set_num_threads64_(2)
    assert linked.scipy_openblas_get_num_threads64_() == 2
    use_one_blas_thread()
    assert linked.scipy_openblas_get_num_threads64_() == 1
