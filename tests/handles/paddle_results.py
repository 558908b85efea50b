"""Results of our own runs of PaddlePaddle. Each file's `source` says how it was made."""

import json
from pathlib import Path

import numpy as np


def cases(name):
    return json.loads((Path(__file__).parent / "paddle" / f"{name}.json").read_text())["cases"]


def array(stored):
    return np.array(stored["data"], stored["dtype"]).reshape(stored["shape"])


def assert_stored(actual, stored):
    np.testing.assert_array_equal(actual, array(stored), strict=True)
