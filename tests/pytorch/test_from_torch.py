import pickle
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import oarlock as ol
from tests.pytorch.reference import as_arrays, gradient_error, gradients_of, torch

nn = torch.nn
RNG = np.random.default_rng(0)
X = RNG.normal(size=(8, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Custom(nn.Module):
    """A linear layer, and what `forward(self, its result, ...)` makes of that."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.linear, self.rest = nn.Linear(4, 4), forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args, **kwargs):
        return self.rest(self, self.linear(x), *args, **kwargs)


def trainer_of(cluster, fn, params, **options):
    return ol.Trainer(
        cluster, lambda p, x: np.mean(fn(p, x) ** 2), params, ol.optim.SGD(0.1), **options
    )


def test_training_with_buffers_follows_pytorch(cluster):
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    module[0].bias.requires_grad_(False)
    fn, params = ol.from_torch(module, torch.tensor(X[:2]))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    with trainer_of(cluster, fn, params, microbatches=2, replicas=2) as trainer:
        for x in X, X[:6] + 1, X * 2:
            optimizer.zero_grad()
            (wanted := module(torch.tensor(x)).square().mean()).backward()
            optimizer.step()
            assert trainer.step(x) == pytest.approx(wanted.item(), rel=1e-5)
        scores, found = trainer.evaluate(X, fn=fn), trainer.params()
    np.testing.assert_allclose(scores, module.eval()(torch.tensor(X)).detach(), atol=1e-5)
    assert list(found) == list(module.state_dict())
    for name, tensor in module.state_dict().items():
        np.testing.assert_allclose(found[name], tensor.numpy(), atol=1e-5, strict=True)


def averages(self, y):
    """Each spelling of a running mean, of which the gradient sees only the value."""
    old = self.norm.running_mean
    self.norm.running_mean = 0.9 * old + y.detach().mean(0)
    self.norm.running_var.data = self.norm.running_var * 0.9 + y.std(0)
    self.norm.bias.data[:2].add_(y.mean(0)[:2])
    return y + old + self.norm.running_mean + self.norm.running_var + self.norm.bias


def attends(self, y):
    return self.encoder(y, mask=nn.Transformer.generate_square_subsequent_mask(y.shape[0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Custom(averages, norm=nn.BatchNorm1d(4).requires_grad_(False)),
        lambda: Custom(lambda self, y: self.lstm(y.view(2, 4, 4))[0], lstm=nn.LSTM(4, 3)),
        lambda: Custom(
            attends,
            encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0), 1, None, False),
        ),
    ],
    ids=["averages", "lstm", "encoder"],
)
def test_two_steps_end_with_pytorchs_state(sim, make):
    module = make()
    trainer = trainer_of(sim, *ol.from_torch(module, X))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for x in X, X + 1:
        trainer.step(x)
        optimizer.zero_grad()
        module(torch.tensor(x)).square().mean().backward()
        optimizer.step()
    for name, found in trainer.params().items():
        np.testing.assert_allclose(found, module.state_dict()[name].numpy(), atol=1e-5)


def test_a_getattr_by_a_variable_does_not_guard_tensors_with_no_elements(sim):
    module, name = nn.Linear(4, 2), "scale"
    fn, params = ol.from_torch(module, X)
    found = ol.Pipeline(sim, lambda p, x: fn(p, x) * getattr(fn, name, 1), params)(X)
    np.testing.assert_allclose(found, as_arrays(module(torch.tensor(X))), atol=1e-6)


def test_dropout_follows_the_mode_and_no_layout(sim):
    ones = np.ones((64, 50), np.float32)
    fn, params = ol.from_torch(nn.Dropout(0.25), ones)
    first = (pipe := ol.Pipeline(sim, fn, params))(ones)
    assert set(first.flat) == {0, np.float32(1 / 0.75)}
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.03)
    assert (pipe(ones) != first).any()
    np.testing.assert_array_equal(ol.Pipeline(sim, fn, params, microbatches=3)(ones), first)
    fn, params = ol.from_torch(nn.Dropout(0.25).eval(), ones)
    np.testing.assert_array_equal(ol.Pipeline(sim, fn, params)(ones), ones)


def test_a_tied_weight_is_there_once_and_gets_both_gradients(sim):
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False))
    module[2].weight = module[0].weight
    fn, params = ol.from_torch(module, X)
    assert list(params) == ["0.weight", "0.bias"]
    wanted = gradients_of(module, module(torch.tensor(X)).square().mean())
    assert gradient_error(trainer_of(sim, fn, params).gradients(X)[1], wanted) < 1e-5
    with pytest.raises(ValueError, match="one tied weight"):
        fn(params | {"2.weight": params["0.weight"]}, X)


def test_python_branches_on_sizes_and_options_are_exported_again(sim):
    def rest(self, y, scale=1.0, flip=False):
        y = y.flip(1) if flip else y
        return {"y": y * scale if y.shape[0] > 3 else -y, "nothing": None}

    module = Custom(rest)
    fn, params = ol.from_torch(module, X, scale=2.0)
    pipe = ol.Pipeline(sim, lambda p, x, options: fn(p, x, **options), params, microbatches=2)
    for rows, options in [(8, {"scale": 2.0}), (8, {"scale": 0.5}), (2, {}), (1, {"flip": True})]:
        wanted, found = module(torch.tensor(X[:rows]), **options), pipe(X[:rows], options)
        assert found["nothing"] is None
        np.testing.assert_allclose(found["y"], as_arrays(wanted["y"]), atol=1e-6)


def test_later_changes_to_the_module_reach_neither_result():
    module = Custom(lambda self, y: y * self.scale, scale=2)
    fn, params = ol.from_torch(module, X)
    wanted = as_arrays(module(torch.tensor(X[:1])))
    module.scale = 3
    module.linear.weight.data.zero_()
    np.testing.assert_allclose(fn(params, X[:1]), wanted, atol=1e-6)  # one row is another export


def test_weights_come_from_a_file_for_a_module_on_the_meta_device(cluster, tmp_path):
    real = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))
    save_file(as_arrays(dict(real.state_dict())), tmp_path / "model.safetensors")
    with torch.device("meta"):
        fn, blanks = ol.from_torch(nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3)), X)
    with ol.Pipeline(cluster, fn, ol.open_safetensors(tmp_path)) as pipe:
        np.testing.assert_allclose(pipe(X), as_arrays(real(torch.tensor(X))), atol=1e-5)
    with (
        pytest.raises(ol.OarlockError, match="meta device"),
        ol.Pipeline(cluster, fn, blanks) as pipe,
    ):
        pipe(X)


def test_a_pickled_function_runs_without_pytorch():
    module = nn.Linear(4, 2)
    code = (
        "import pickle, sys; sys.modules['torch'] = None; "
        "fn, params, x = pickle.load(sys.stdin.buffer); print(fn(params, x).sum())"
    )
    given = pickle.dumps((*ol.from_torch(module, X[:3]), X))
    done = subprocess.run(
        [sys.executable, "-c", code], input=given, capture_output=True, check=True
    )
    assert float(done.stdout) == pytest.approx(module(torch.tensor(X)).sum().item(), rel=1e-5)


def test_a_module_may_fill_in_a_setting_or_keep_a_result():
    def rest(self, y):
        self.kind = self.kind or "double"
        return y * 2 if self.kind == "double" else y

    def keep(self, y):
        self.last = y.shape[1]
        return y * 2

    for module in Custom(rest, kind=None), Custom(keep, last=None):
        fn, params = ol.from_torch(module, X)
        np.testing.assert_allclose(fn(params, X), as_arrays(module(torch.tensor(X))), atol=1e-6)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, g: -g)


def counts(self, y):
    self.calls += 1
    return y * self.calls


def only_at_first(self, y):
    scale, self.is_first = 1 + self.is_first, False
    return y * scale


def caches(self, y):
    self.register_buffer("table", torch.ones(y.shape[0], 1), persistent=False)
    return y * self.table


def with_a_meta_buffer():
    module = Custom(lambda self, y: y * self.table)
    module.register_buffer("table", torch.ones(4, device="meta"), persistent=False)
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(Custom(lambda _, y: y.i0())), r"aten.i0.*0 \(Custom\)"),
        (lambda: Custom(lambda _, y: y if y.sum() > 0 else -y), "value of a tensor"),
        (lambda: Custom(lambda _, y: y * np.random.rand()), "generator"),
        (lambda: Custom(lambda _, y: Reversed.apply(y)), "Reversed has a backward of its own"),
        (lambda: Custom(counts, calls=0), "reads and assigns calls"),
        (lambda: Custom(only_at_first, is_first=True), "reads and assigns is_first"),
        (lambda: Custom(caches), "to table. If it is a cache"),
        (lambda: Custom(lambda _, y: y.detach()[:1] + y.relu_()), "reads the detached one"),
        (with_a_meta_buffer, "table is on the meta device"),
    ],
)
def test_what_would_differ_is_refused_by_name(sim, make, message):
    with pytest.raises(ol.TraceError, match=message):
        trainer_of(sim, *ol.from_torch(make(), X)).step(X)


def test_a_negative_index_is_an_error_where_pytorch_says_so(sim):
    fn, params = ol.from_torch(Custom(lambda _, y, at: y.gather(1, at)), X, np.zeros((8, 1), int))
    with pytest.raises(ol.OpError, match="row -1 is outside"):
        ol.Pipeline(sim, fn, params, microbatches=2)(X, np.full((8, 1), -1))
