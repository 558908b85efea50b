"""`explain()` and a profile say where the time goes in the user's own lines."""

import sys
import time

import numpy as np

import oarlock as ol
from tests.graph.tables import trainer_of

PAUSE = 0.02


@ol.op(out=lambda x: x, rowwise=True)
def paused(x):
    time.sleep(PAUSE)
    return x


def loss(params, x):
    with ol.stage(0):
        h = np.tanh(paused(x) @ params["small"])
    with ol.stage(1):
        wide = h @ params["large"]
        return np.mean(wide)


def line(offset):
    return f"{__file__}:{loss.__code__.co_firstlineno + offset}:"


PARAMS, X = {"small": np.ones((2, 512)), "large": np.ones((512, 1024))}, np.ones((256, 2))


def test_a_profile_has_the_time_of_each_line(cluster):
    tracer = sys.gettrace()
    with trainer_of(cluster, loss, PARAMS, microbatches=2) as trainer:
        with cluster.profile(lines=True) as profile:
            trainer.step(X)
        with cluster.profile() as without:
            trainer.step(X)
    seconds = {where.partition(" ")[0]: spent for where, spent in profile.lines.items()}
    assert seconds.keys() == {line(2), line(4), line(5)}
    assert seconds[line(2)] >= 2 * PAUSE
    assert [*seconds.values()] == sorted(seconds.values(), reverse=True)
    assert line(4) in str(profile)
    assert not without.lines
    assert sys.gettrace() is tracer


def test_explain_opens_with_the_dearest_stage_and_line(sim):
    trainer = trainer_of(sim, loss, PARAMS, microbatches=64)
    trainer.step(X)
    summary = trainer.explain().partition("# plan of")[0].splitlines()
    shares = [text.strip().partition("% ")[2] for text in summary if "% " in text]
    assert shares[0] == "on stage 1, which reads 4.0 MiB of parameters"
    assert line(4) in shares[2]
    assert len(summary) <= 24
