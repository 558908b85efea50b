"""RNN: `ol.dynamic_rnn` against the same cell on a padded, masked batch, of which 3/4 is padding.

The model averages each sequence's states. It is timed as a plain call, and as a Trainer's step on
one device. The ragged batch gets new offsets for each call, so their ranking is paid for each time.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import oarlock as ol
from benchmarks import actors
from benchmarks.race import Contender, Lap, Run, check_losses, in_blocks, milliseconds, race
from benchmarks.report import Ratio, ratio_table

Params = dict[str, np.ndarray]

SEQUENCES, LONGEST, INPUTS, WIDTH = 64, 100, 64, 128
BLOCK_STEPS = 10
FORWARD, STEP = CASES = ["Plain forward", "Trainer step"]
CONTENDERS = {
    "ragged": Contender("dynamic_rnn", "benchmarks.rnn:ragged"),
    "padded": Contender("Padded", "benchmarks.rnn:padded"),
}
TARGET = Ratio(CONTENDERS["padded"].label, CONTENDERS["ragged"].label, at_least=1.5)


def report(rounds: int) -> str:
    laps = race(CONTENDERS, CASES, rounds)
    check_losses({name: {STEP: laps[name][STEP]} for name in laps})
    np.testing.assert_allclose(*(laps[name][FORWARD][0].results for name in laps), rtol=1e-5)
    return f"## RNN\n\n{ratio_table('ms', CASES, milliseconds(CONTENDERS, laps), [TARGET])}"


def advance(params: Params, state: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.tanh(x @ params["input"] + state @ params["recurrent"] + params["bias"])


def ragged_loss(params: Params, x: ol.LoDTensor, y: np.ndarray) -> np.floating:
    def cell(state: np.ndarray, x_t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        state = advance(params, state, x_t)
        return state, state

    _, states = ol.dynamic_rnn(cell, x, ol.zeros((y.shape[0], WIDTH), np.float32))
    return np.mean((ol.sequence_pool(states, "mean") @ params["readout"] - y) ** 2)


def padded_loss(params: Params, x: np.ndarray, mask: np.ndarray, y: np.ndarray) -> np.floating:
    # The padding comes last, so it is enough to mask the outputs and let the state run on.
    state = total = ol.zeros((y.shape[0], WIDTH), np.float32)
    for t in range(LONGEST):
        state = advance(params, state, x[:, t])
        total = total + state * mask[:, t, None]
    return np.mean((total / mask.sum(axis=1, keepdims=True) @ params["readout"] - y) ** 2)


def problem() -> tuple[Params, np.ndarray, np.ndarray, np.ndarray]:
    """The parameters, a padded batch, which of its places are real, and the targets."""
    rng = np.random.default_rng(0)
    shapes = {"input": (INPUTS, WIDTH), "recurrent": (WIDTH, WIDTH), "readout": (WIDTH,)}
    params = {name: rng.standard_normal(s, np.float32) / s[0] ** 0.5 for name, s in shapes.items()}
    params["bias"] = np.zeros(WIDTH, np.float32)
    # Many are short and a few long, as sentences are: from 1 to LONGEST, a quarter on average.
    lengths = 1 + np.round((LONGEST - 1) * np.linspace(0, 1, SEQUENCES) ** 3.18)
    assert round(lengths.mean()) == LONGEST / 4
    is_real = np.arange(LONGEST) < rng.permutation(lengths)[:, None]
    x = rng.standard_normal((SEQUENCES, LONGEST, INPUTS), np.float32) * is_real[..., None]
    return params, x, is_real, rng.standard_normal(SEQUENCES, np.float32)


def ragged() -> AbstractContextManager[Run]:
    params, x, is_real, y = problem()
    rows, lod = x[is_real], [np.append(0, is_real.sum(axis=1).cumsum())]
    return _start(ragged_loss, params, lambda: (ol.LoDTensor(rows, lod), y))


def padded() -> AbstractContextManager[Run]:
    params, x, is_real, y = problem()
    mask = is_real.astype(np.float32)
    return _start(padded_loss, params, lambda: (x, mask, y))


@contextmanager
def _start(loss: Callable[..., Any], params: Params, batch: Callable[[], Any]) -> Iterator[Run]:
    with actors.cluster(1) as (cluster, finish):
        trainer = ol.Trainer(cluster, loss, params, ol.optim.SGD(0.01))

        def run(case: str) -> Lap:
            call = trainer.step if case == STEP else partial(loss, params)
            with threadpool_limits(1):
                return in_blocks(lambda: call(*batch()), BLOCK_STEPS, finish)

        yield run
