import re

import numpy as np
import pytest

import oarlock as ol
from examples import train_transformer as example
from oarlock.devices.base import tree

SMALL = {"WORDS": 40, "WIDTH": 16, "HEADS": 2, "CONTEXT": 6, "BATCH": 5, "WARM_UP_STEPS": 4}
NO_DROPOUT = example.Loss(dropout=0)


def by_path(params):
    leaves, structure = tree.flatten(params)
    return dict(zip(tree.paths(structure), leaves, strict=True))


def is_decayed(path):
    return path.endswith(("attend", "merge", "up", "down"))


@pytest.fixture
def params(monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(example, name, value)
    return example.initial_params(np.random.default_rng(0))


@pytest.fixture
def texts():
    """Two batches, which make one step."""
    shape = (example.ACCUMULATED, SMALL["BATCH"], SMALL["CONTEXT"] + 1)
    return np.random.default_rng(1).integers(SMALL["WORDS"], size=shape)


def test_the_gradients_are_the_plain_loss_s_slopes(sim, params, texts):
    loss, gradients = example.make_trainer(sim, NO_DROPOUT, params).gradients(texts[0])
    assert loss == pytest.approx(NO_DROPOUT(params, texts[0]), rel=1e-5)
    gradients = by_path(gradients)
    assert not gradients.pop("positions").any()
    for path, gradient in gradients.items():
        leaf, norm = by_path(params)[path], np.linalg.norm(gradient)
        start, ends = leaf.copy(), []
        for distance in (2e-3, -2e-3, 0):
            leaf[...] = start + distance * gradient / norm
            ends.append(NO_DROPOUT(params, texts[0]))
        assert (ends[0] - ends[1]) / 4e-3 == pytest.approx(norm, rel=0.02, abs=3e-4), path


@pytest.mark.parametrize("lion", [False, True], ids=["adamw", "lion"])
def test_steps_are_those_of_plain_numpy(cluster, params, texts, lion):
    trainer = example.make_trainer(cluster, NO_DROPOUT, params, lion)
    expected, whole = by_path(params), np.concatenate(texts)
    mean, square = dict.fromkeys(expected, 0), dict.fromkeys(expected, 0)
    for t in range(1, 6):
        loss, gradients = trainer.gradients(whole)
        assert example.step(trainer, iter(texts)) == pytest.approx(loss, rel=1e-5)
        gradients = by_path(gradients)
        del gradients["positions"]
        norm = np.sqrt(sum(np.sum(g**2) for g in gradients.values()))
        assert norm > example.CLIP_NORM
        rate = (1e-3 if lion else 3e-3) * min(t / 4, 1)
        for path, gradient in gradients.items():
            g = gradient * example.CLIP_NORM / norm
            if lion:
                change = np.sign(0.9 * mean[path] + 0.1 * g)
                mean[path] = 0.99 * mean[path] + 0.01 * g
            else:
                mean[path] = 0.9 * mean[path] + 0.1 * g
                square[path] = 0.999 * square[path] + 0.001 * g**2
                change = mean[path] / (1 - 0.9**t) / (np.sqrt(square[path] / (1 - 0.999**t)) + 1e-8)
            decay = 0.1 * expected[path] * is_decayed(path)
            expected[path] = expected[path] - rate * (change + decay)
    for path, found in by_path(trainer.params()).items():
        np.testing.assert_allclose(found, expected[path], atol=2e-5, err_msg=path)


def test_dropout_is_new_in_each_batch_and_off_in_evaluation(sim, params, texts, monkeypatch):
    trainer, text = example.make_trainer(sim, example.Loss(), params), texts[0]
    for _ in range(8):  # until some words are right
        trainer.step(text)
    losses = [trainer.accumulate(text), trainer.accumulate(text), trainer.evaluate(text)]
    assert np.diff(sorted(losses)).min() > 1e-4
    noted = {}
    monkeypatch.setattr(ol, "metric", noted.__setitem__)
    assert losses[2] == pytest.approx(NO_DROPOUT(trainer.params(), text), rel=1e-5)
    assert trainer.evaluation_metrics == pytest.approx(noted)
    assert 0 < noted["accuracy"] < 1


def test_half_precision_skips_what_overflows_and_then_follows_float32(cluster, params, texts):
    half = example.make_trainer(cluster, example.Loss(np.float16, dropout=0), params)
    full = example.make_trainer(cluster, NO_DROPOUT, params)
    example.step(half, iter(texts))
    assert (half.steps, half.skipped) == (0, 1)
    np.testing.assert_equal(half.params(), params)

    curve = [example.step(half, iter(texts)) for _ in range(12)]
    assert half.steps >= 5
    assert half.loss_scale == example.LOSS_SCALE / 2**half.skipped
    expected = [example.step(full, iter(texts)) for _ in range(half.steps)]
    assert expected[-1] < expected[0] - 0.1
    np.testing.assert_allclose(curve[-half.steps :], expected, atol=5e-3)
    assert {leaf.dtype.name for leaf in by_path(half.params()).values()} == {"float32"}
    assert "promoted" not in half.explain()


def test_the_script_lowers_the_held_out_loss(simulated, params, capsys):
    example.main(["--steps", "15"])
    losses = [float(loss) for loss in re.findall(r"held out (\S+),", capsys.readouterr().out)]
    assert len(losses) == example.REPORTS
    assert losses[-1] < losses[0] - 0.3


def torch_curve(torch, params, batches, steps):
    """The same run from PyTorch's own layers, clipping, schedule and optimizer."""
    f = torch.nn.functional
    p = {path: torch.tensor(leaf, requires_grad=True) for path, leaf in by_path(params).items()}
    positions = p.pop("positions").detach()

    def norm(x, gain):
        return f.rms_norm(x, gain.shape, gain, 1e-5)

    def loss(text):
        x = f.embedding(text[:, :-1], p["embedding"]) + positions
        for at in (f"layers.{i}." for i in range(example.LAYERS)):
            parts = (norm(x, p[at + "gains.0"]) @ p[at + "attend"]).chunk(3, -1)
            heads = (part.unflatten(-1, (example.HEADS, -1)).transpose(1, 2) for part in parts)
            mixed = f.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + mixed.transpose(1, 2).flatten(2) @ p[at + "merge"]
            x = x + f.silu(norm(x, p[at + "gains.1"]) @ p[at + "up"]) @ p[at + "down"]
        scores = f.linear(norm(x, p["gain"]), p["embedding"])
        return f.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())

    groups = [{"params": [p[path]], "weight_decay": 0.1 * is_decayed(path)} for path in p]
    optimizer = torch.optim.AdamW(groups, 3e-3)
    warm_up = example.WARM_UP_STEPS
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / warm_up, total_iters=warm_up - 1)
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss(torch.tensor(np.vstack([next(batches) for _ in range(example.ACCUMULATED)])))
        value.backward()
        torch.nn.utils.clip_grad_norm_(p.values(), example.CLIP_NORM)
        optimizer.step()
        schedule.step()
        yield value.item()


def test_200_steps_follow_pytorch(actors, params, torch):
    torch.set_num_threads(1)
    expected = list(torch_curve(torch, params, example.read_text()[0], 200))
    batches = example.read_text()[0]
    with example.make_trainer(actors, NO_DROPOUT, params) as trainer:
        curve = [example.step(trainer, batches) for _ in range(200)]
    assert np.mean(expected[-20:]) < expected[0] - 1
    # So close only because the model is smooth: a ReLU's corner amplifies rounding.
    np.testing.assert_allclose(curve, expected, rtol=0, atol=1e-4)
