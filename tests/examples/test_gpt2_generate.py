import json
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

import oarlock as ol
from examples import gpt2_generate as gpt2

VOCABULARY, POSITIONS, WIDTH, CHUNK = 50, 32, 8, 4
MODEL = gpt2.GPT2(layers=3, heads=2)


def prompts_of(*lengths):
    return [np.random.default_rng(n).integers(VOCABULARY, size=n).tolist() for n in lengths]


def plain(weights, prompts, count):
    """As `from_transformers`, by plain calls that read the whole text again for every token."""
    texts = [list(prompt) for prompt in prompts]
    for text in texts * count:
        text.append(int(MODEL(weights, np.array(text)).argmax()))
    return [text[-count:] for text in texts], [MODEL(weights, np.array(p)) for p in prompts]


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
    # Large biases would choose the same token whatever the text.
    return {
        name: rng.standard_normal(shape, np.float32) / (10 if name.endswith("bias") else 1)
        for name, shape in named.items()
    }


@pytest.fixture
def folder(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(gpt2, "CHUNK", CHUNK)
    config = {"model_type": "gpt2", "n_layer": MODEL.layers, "n_head": MODEL.heads}
    config |= {"vocab_size": VOCABULARY, "n_positions": POSITIONS, "n_embd": WIDTH}
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored = {f"transformer.{name}": value for name, value in weights.items()}
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path


def test_cached_requests_in_flight_write_what_plain_calls_do(cluster, folder, weights):
    prompts = prompts_of(1, CHUNK, CHUNK + 1, POSITIONS - 6)
    tokens, logits = plain(weights, prompts, 6)
    assert len(set(np.ravel(tokens))) > 5
    pipe = gpt2.load(cluster, folder)
    assert gpt2.generate(pipe, prompts, 6) == tokens
    with pipe.session() as session:
        found = session(gpt2.in_chunks(prompts[-1]))
    assert (found.shape, found.dtype) == ((7, VOCABULARY), np.float32)
    np.testing.assert_allclose(found[-1], logits[-1], atol=1e-3)


def test_a_device_holds_the_weights_and_the_cache_of_its_own_layer(sim, folder):
    pipe = gpt2.load(sim, folder)
    for ids in prompts_of(3, 1):
        pipe(gpt2.in_chunks(ids))
    for i, device in enumerate(sim.devices[:3]):
        scope = device.scope
        assert {name.split(".")[1] for name in scope if name.startswith("h.")} == {str(i)}
        assert scope[f"h.{i}.attn.keys"].shape == (MODEL.heads, 4, WIDTH // MODEL.heads)


@pytest.mark.parametrize(
    ("layers", "stages", "cuts"), [(6, 1, ()), (6, 2, (6,)), (6, 3, (3, 6)), (12, 3, (6, 12))]
)
def test_the_cuts_weigh_the_output_layer_as_about_five_others(layers, stages, cuts):
    config = {"n_layer": layers, "vocab_size": 50257, "n_embd": 768}
    assert gpt2.balanced_cuts(config, stages) == cuts


def test_a_new_length_does_not_trace_again(sim, folder, monkeypatch):
    traces, call = [], gpt2.GPT2.__call__
    monkeypatch.setattr(gpt2.GPT2, "__call__", lambda *args: traces.append(1) or call(*args))
    pipe = gpt2.load(sim, folder)
    gpt2.generate(pipe, prompts_of(2, 2 * CHUNK), 2)
    # With a cache and without: a lone chunk, and for several the whole prompt and one of them.
    assert len(traces) == 6
    gpt2.generate(pipe, prompts_of(1, 3, CHUNK + 1, 5 * CHUNK + 2), 5)
    assert len(traces) == 6


def test_requests_overlap_since_the_last_stage_can_wait_for_all_to_enter_the_first(
    actors, folder, weights, monkeypatch
):
    prompts, entered, layer_norm = prompts_of(1, 2, 3), folder / "entered", gpt2.layer_norm
    expected = plain(weights, prompts, 3)[0]

    @ol.op(out=lambda x: x)
    def enter(x):
        with entered.open("a") as file:
            file.write(".")
        return x

    @ol.op(out=lambda x: x)
    class Leave:
        tokens = 0  # each session has an instance of its own

        def __call__(self, x):
            self.tokens += 1
            give_up = time.monotonic() + 30
            while entered.stat().st_size < len(prompts) * self.tokens:
                assert time.monotonic() < give_up, "the requests run one after another"
                time.sleep(0.001)
            return x

    gates = {"h.0.ln_1": enter, "ln_f": Leave()}
    monkeypatch.setattr(
        gpt2, "layer_norm", lambda w, name, x: layer_norm(w, name, gates.get(name, np.copy)(x))
    )
    with gpt2.load(actors, folder) as pipe:
        assert gpt2.generate(pipe, prompts, 3) == expected


def test_the_check_fails_at_another_token_a_far_logit_or_a_nan(sim, folder, weights, monkeypatch):
    pipe, prompts = gpt2.load(sim, folder), prompts_of(2, 3)
    tokens, logits = plain(weights, prompts, 1)

    def check(token=0, logit=0.0):
        theirs = [tokens[0], [tokens[1][0] + token]], [logits[0], logits[1] + logit]
        monkeypatch.setattr(gpt2, "from_transformers", lambda *_: theirs)
        gpt2.check(pipe, folder, prompts, 1)

    check()
    for fault in ({"token": 1}, {"logit": 2e-3}, {"logit": np.nan}):
        with pytest.raises(SystemExit, match=r"agree to 0\.001"):
            check(**fault)


def test_it_writes_what_transformers_does(sim, folder, capsys):
    pytest.importorskip("torch", reason="needs PyTorch")
    pytest.importorskip("transformers", reason="needs the transformers library")
    gpt2.check(gpt2.load(sim, folder), folder, prompts_of(1, 9, POSITIONS - 6), 6)
    assert "18 of 18" in capsys.readouterr().out
