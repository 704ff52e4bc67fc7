import numpy as np
import pytest
from threadpoolctl import threadpool_info

from fastpath.cpu import pool
from fastpath.cpu.matmul.blas import product


@pytest.mark.parametrize(("m", "n"), [(301, 130), (130, 301), (2, 9001), (3, 3)])
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_panels_cover_the_product_and_leave_blas_as_it_was(m, n, threads, monkeypatch):
    monkeypatch.setattr(pool, "_chosen_threads", threads)
    rng, before = np.random.default_rng(0), threadpool_info()
    left, right = (rng.integers(1, 9, (rows, 640)) for rows in (m, n))
    assert np.array_equal(product(left.astype(np.float32), right.astype(np.float32)), left @ right.T)
    assert threadpool_info() == before
