import numpy as np
import pytest

import oarlock as ol
from examples import distilgpt2

VOCABULARY, POSITIONS, WIDTH = 50, 16, 8
MODEL = distilgpt2.GPT2(layers=3, heads=2)


@pytest.fixture
def weights():
    """Small and random, under the names of the real ones."""
    shapes = {"ln_f": (WIDTH,)}
    for i in range(MODEL.layers):
        shapes |= {
            f"h.{i}.ln_1": (WIDTH,),
            f"h.{i}.attn.c_attn": (WIDTH, 3 * WIDTH),
            f"h.{i}.attn.c_proj": (WIDTH, WIDTH),
            f"h.{i}.ln_2": (WIDTH,),
            f"h.{i}.mlp.c_fc": (WIDTH, 4 * WIDTH),
            f"h.{i}.mlp.c_proj": (4 * WIDTH, WIDTH),
        }
    named = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, shape in shapes.items():
        named |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in named.items()}


def test_three_stages_give_the_plain_logits(sim, weights):
    pipe = ol.Pipeline(sim, MODEL, weights, microbatches=distilgpt2.MICROBATCHES)
    for shape in [(1, 1), (5, 7), (2, POSITIONS)]:
        ids = np.random.default_rng(1).integers(VOCABULARY, size=shape)
        logits = pipe(ids)
        assert (logits.shape, logits.dtype) == ((*shape, VOCABULARY), np.float32)
        np.testing.assert_allclose(logits, MODEL(weights, ids), atol=1e-4)
    assert "stage 2 on cpu:2" in pipe.explain()


def test_greedy_adds_the_likeliest_token_at_each_position(sim, weights):
    ids = distilgpt2.greedy(ol.Pipeline(sim, MODEL, weights), [3, 1, 4], 5)
    # One call on the finished text gives all five choices only if attention is causal.
    likeliest = MODEL(weights, np.array([ids]))[0].argmax(axis=-1)
    assert ids == [3, 1, 4, *likeliest[2:7]]


def test_the_check_reports_the_largest_difference(capsys):
    distilgpt2.judge([1e-5, 4e-4, 2e-4])
    assert "4.00e-04" in capsys.readouterr().out


@pytest.mark.parametrize("bad", [2e-3, np.nan])
def test_the_check_fails_beyond_its_tolerance(bad):
    with pytest.raises(SystemExit, match=r"agree to 0\.001"):
        distilgpt2.judge([1e-5, bad])
