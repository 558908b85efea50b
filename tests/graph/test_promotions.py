"""explain() points out where a narrow float became float64."""

import math

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_blames, each, trainer_of

X = np.ones((4, 3), np.float32)


def notes(program, *args):
    program(*args) if isinstance(program, ol.Pipeline) else program.step(*args)
    return [line for line in program.explain().splitlines() if line.startswith("promoted: ")]


def into_a_wide_buffer(x):
    buffer = ol.zeros(x.shape)
    buffer[:] = x
    return buffer


PROMOTING = [
    into_a_wide_buffer,
    lambda x: np.tanh(x / np.sqrt(3)) + x,
    lambda x: x * x.argmax(),
    lambda x: np.einsum("ij,jk", x, np.eye(3)),
    lambda x: np.concatenate([x, np.zeros((1, 3))]),
]
KEEPING = [
    lambda x: x / math.sqrt(3) + np.float32(2) * (x > 0),
    lambda x: x.astype(float) * np.float64(2) + x.sum(dtype=float),
    lambda x: (
        np.median(x),
        np.nanstd(x),
        x.mean(where=x > 0),
        np.fft.rfft(x),
        np.quantile(x, 0.2),
    ),
    lambda x: (x * np.float64(2), x)[1],
]


@each(PROMOTING)
def test_the_line_is_named_once(sim, fn):
    (note,) = notes(ol.Pipeline(sim, fn), X)
    assert "float32 to float64" in note
    assert_blames(note, fn)


@each(KEEPING)
def test_what_stays_narrow_or_is_asked_for_is_not(sim, fn):
    assert notes(ol.Pipeline(sim, fn), X) == []


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_trainer_names_the_cause(sim, dtype):
    trainer = trainer_of(sim, lambda w, x: np.mean(w * np.ones(3)), np.ones(3, dtype))
    (note,) = notes(trainer, X)
    assert note.startswith(f"promoted: {dtype} to float64 by multiply with a constant of float64")
