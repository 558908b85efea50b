"""`ol.nn` against `torch.nn.functional`: plainly, and split into micro-batches with gradients."""

import numpy as np
import pytest

import oarlock as ol
from tests.pytorch.reference import as_tensors, torch

F = torch.nn.functional
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


def tied(*shape):
    return RNG.integers(-1, 2, shape).astype(float)


IMAGE, LABELS = normal(5, 4, 9, 8), np.array([2, -100, 0, 1, 2])
Q, K, V = normal(5, 4, 6, 3), normal(5, 2, 7, 3), normal(5, 2, 7, 5)
SEES = (RNG.random((5, 1, 6, 7)) < 0.6) & (np.arange(6) != 2)[:, None]  # one query sees nothing

# A layer's name, its arguments and its options. The first argument has the batch's rows.
CASES = [
    ("relu", [tied(5, 7)], {}),
    ("gelu", [normal(5, 7)], {}),
    ("gelu", [normal(5, 7)], {"approximate": "tanh"}),
    ("silu", [normal(5, 7) * 300], {}),
    ("softmax", [normal(5, 7, 3) * 300], {"dim": 1}),
    ("log_softmax", [normal(5, 7)], {"dim": 0}),
    ("layer_norm", [IMAGE, (9, 8), normal(9, 8), normal(9, 8)], {"eps": 0.1}),
    ("rms_norm", [IMAGE, (8,), normal(8)], {}),
    ("batch_norm", [IMAGE, None, None, normal(4), normal(4)], {"training": True}),
    ("cross_entropy", [normal(5, 3), LABELS], {}),
    ("cross_entropy", [normal(5, 3), LABELS], {"weight": RNG.random(3), "label_smoothing": 0.2}),
    ("cross_entropy", [normal(5, 3, 6), RNG.integers(0, 3, (5, 6))], {"reduction": "none"}),
    ("cross_entropy", [normal(5, 3), RNG.random((5, 3))], {"label_smoothing": 0.1}),
    ("conv1d", [normal(5, 4, 11), normal(6, 4, 3), normal(6)], {"stride": 2, "padding": 1}),
    ("conv1d", [normal(5, 4, 11), normal(6, 2, 3)], {"padding": "same", "groups": 2}),
    ("conv2d", [IMAGE, normal(6, 4, 3, 3), normal(6)], {"padding": 1}),
    ("conv2d", [IMAGE, normal(6, 4, 1, 1)], {"stride": 2}),
    ("conv2d", [IMAGE, normal(6, 4, 2, 3)], {"stride": (3, 2), "padding": (4, 0), "dilation": 2}),
    ("conv2d", [IMAGE, normal(4, 1, 3, 3)], {"stride": 2, "padding": 1, "groups": 4}),
    ("conv2d", [IMAGE, normal(8, 1, 3, 3)], {"groups": 4}),
    ("max_pool2d", [tied(5, 4, 9, 8), 3], {"stride": 2, "padding": 1}),
    ("max_pool2d", [IMAGE, (2, 3)], {"dilation": 2, "ceil_mode": True}),
    ("avg_pool2d", [IMAGE, 2], {}),
    ("avg_pool2d", [IMAGE, 3], {"stride": 2, "padding": 1, "ceil_mode": True}),
    ("avg_pool2d", [IMAGE, 3], {"padding": 1, "count_include_pad": False}),
    ("attention", [Q, K, V], {}),
    ("attention", [Q, K, V], {"causal": True, "scale": 0.3}),
    ("attention", [Q, K, V], {"mask": SEES}),
    ("attention", [Q, K, V], {"mask": np.where(SEES, normal(6, 7), -np.inf)}),
]


def attention(q, k, v, mask=None, causal=False, scale=None):
    return F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)


def is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("name", "args", "options"), CASES, ids=[case[0] for case in CASES])
def test_a_layer_and_its_gradients_are_pytorchs(sim, name, args, options, dtype):
    args = [x.astype(dtype) if is_float(x) else x for x in args]
    options = {key: x.astype(dtype) if is_float(x) else x for key, x in options.items()}
    tensors = [t.requires_grad_() if is_float(x) else t for x, t in zip(args, as_tensors(args))]  # noqa: B905
    wanted = (attention if name == "attention" else getattr(F, name))(
        *tensors, **as_tensors(options)
    )
    near = {"rtol": 1e-9, "atol": 1e-9} if dtype is np.float64 else {"rtol": 1e-3, "atol": 1e-4}
    found = getattr(ol.nn, name)(*args, **options)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, wanted.detach(), **near)

    def loss(p, ones):
        own = [p.get(at, x) for at, x in enumerate(args)]
        own[0] = own[0] * ones
        return np.sin(getattr(ol.nn, name)(*own, **options)).sum()

    params = {at: x for at, x in enumerate(args) if is_float(x)}
    with ol.Trainer(sim, loss, params, ol.optim.SGD(0.1), microbatches=2) as trainer:
        _, gradients = trainer.gradients(np.ones_like(args[0]))
    wanted.sin().sum().backward()
    for at, gradient in gradients.items():
        np.testing.assert_allclose(gradient, tensors[at].grad, **near)


def test_convolutions_large_enough_for_blocks_and_kernels(cluster):
    x = normal(4, 16, 40, 36).astype(np.float32)
    shapes = {"a": (32, 16, 3, 3), "b": (32, 1, 5, 5), "c": (8, 32, 3, 3), "scale": (32,)}
    params = {name: normal(*shape).astype(np.float32) / 9 for name, shape in shapes.items()}

    def network(nn, p, x):
        x = nn.batch_norm(nn.conv2d(x, p["a"], padding=1), None, None, p["scale"], training=True)
        x = nn.silu(x + nn.conv2d(x, p["b"], padding=2, groups=32))
        return (nn.conv2d(nn.avg_pool2d(x, 2), p["c"], stride=2) ** 2).mean()

    tensors = {name: t.requires_grad_() for name, t in as_tensors(params).items()}
    (wanted := network(F, tensors, torch.tensor(x))).backward()
    with ol.Trainer(cluster, lambda p, x: network(ol.nn, p, x), params, ol.optim.SGD(1)) as trainer:
        loss, gradients = trainer.gradients(x)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    for name, t in tensors.items():
        np.testing.assert_allclose(gradients[name], t.grad, atol=1e-4 * t.grad.abs().max().item())
