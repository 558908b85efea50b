"""Data as PyTorch and transformers give it."""

import numpy as np
import pytest

import oarlock as ol

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.oarlock(devices=2)


def squared_error(w, x, y):
    return ((x @ w - y) ** 2).mean()


def loader(dtype=torch.float32):
    x = torch.randn(10, 4, generator=torch.Generator().manual_seed(0)).to(dtype)
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x[:, :3], x[:, 3]), 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loss", [squared_error, lambda w, batch: squared_error(w, *batch)])
def test_a_data_loader_trains_and_resumes_as_in_pytorch(cluster, tmp_path, loss, dtype):
    def run(steps):
        start, sgd = np.ones(3, np.float32), ol.optim.SGD(0.1)
        with ol.Trainer(cluster, loss, start, sgd, microbatches=2) as trainer:
            return trainer.fit(loader(dtype), steps=steps, checkpoint=tmp_path, progress=False)

    w, expected = torch.ones(3), []
    for x, y in [*loader(dtype)] * 2:
        grad, value = torch.func.grad_and_value(squared_error)(w, x.float(), y.float())
        w, expected = w - 0.1 * grad, [*expected, float(value)]
    assert run(2) + run(6) == pytest.approx(expected, rel=1e-5)


def test_map_takes_a_data_loader(sim):
    results = ol.Pipeline(sim, lambda x, y: x[:, 0] + y).map(loader())
    assert [r.tolist() for r in results] == [(x[:, 0] + y).tolist() for x, y in loader()]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_tensors_keep_their_dtype_and_numbers(sim, name):
    x = torch.linspace(-3, 3, 12).reshape(3, 4).to(getattr(torch, name)).T
    got = ol.Pipeline(sim, lambda x: x[:, 1:], microbatches=2)(x)
    assert (got.dtype.name, got.astype(float).tolist()) == (name, x[:, 1:].float().tolist())


@pytest.mark.parametrize("kind", ["pt", "np"])
def test_a_batch_encoding_is_split_like_a_dict(cluster, tmp_path, kind):
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")

    def encoded(count):
        return tokenizer(["a b " * count, "b"], ["a", "b"], padding=True, return_tensors=kind)

    def loss(w, batch):
        return np.sum(w[batch.input_ids] * {**batch}["attention_mask"])

    def run(steps):
        with ol.Trainer(cluster, loss, np.arange(3.0), ol.optim.SGD(0), microbatches=2) as trainer:
            losses = trainer.fit(encoded, steps=steps, checkpoint=tmp_path, progress=False)
            assert "{0: 1, 1: 1}" in trainer.explain()
            return losses

    assert run(2) + run(4) == [5, 8, 11, 14]
    with pytest.raises(TypeError, match="looks like one"):
        ol.Trainer(cluster, loss, np.ones(3), ol.optim.SGD(0)).fit(encoded(1))
