import ml_dtypes
import numpy as np
import pytest

import fpsim
from tests.shared_data import shared

RECIPE_COUNTS = {"nvfp4": 7, "mxfp4": 8, "mxfp6-e2m3": 4, "mxfp6-e3m2": 4, "mxfp8-e4m3": 6, "mxfp8-e5m2": 4, "fp8": 2}


def bits(array):
    return array.view(f"u{array.itemsize}").ravel()


@pytest.mark.parametrize("name", RECIPE_COUNTS)
def test_every_recording_is_reproduced(name):
    data = np.load(shared(f"recorded/{name}.npz"))
    recordings = [key.split("/")[:2] for key in data if key.endswith("/codes")]
    assert len({recipe for recipe, _ in recordings}) == RECIPE_COUNTS[name]
    differing = {}
    for recipe, case in recordings:
        x = data[f"input/{case}"].view(np.float32 if case.endswith(".f32") else ml_dtypes.bfloat16)
        q = fpsim.quantize(x, recipe)
        assert q.codes.any()
        for field in ("codes", "scales", "global_scale")[: 2 + q.recipe.scheme.two_level]:
            got, expected = bits(getattr(q, field)), data[f"{recipe}/{case}/{field}"].ravel()
            if (wrong := np.flatnonzero(got != expected)).size:
                differing[recipe, case, field] = (wrong.size, got[wrong[0]], expected[wrong[0]])
    assert not differing, "\n".join(f"{where}: count, got, expected = {what}" for where, what in differing.items())
