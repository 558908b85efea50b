"""The bfloat16 of ml_dtypes, which NumPy does not know for a float."""

import numpy as np
from ml_dtypes import bfloat16

import oarlock as ol
from tests.graph.tables import run

X = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)


def test_a_product_is_float32_and_no_device_is_left_to_decide_that(sim):
    def square(x):
        return x.astype(bfloat16) @ x.astype(bfloat16)

    pipe = ol.Pipeline(sim, square)
    np.testing.assert_array_equal(pipe(X), square(X), strict=True)
    assert "dtype=xp.float32" in pipe.explain()


def test_nanmax_skips_nans(sim):
    x = np.array([[1, np.nan, 3]], bfloat16)
    assert run(sim, lambda x: np.nanmax(x, 1), x).tolist() == [3]
