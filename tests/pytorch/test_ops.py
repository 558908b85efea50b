"""ATen's ops, by what users call. A case is exported at one size and run at another."""

import numpy as np
import pytest

import oarlock as ol
from tests.pytorch.reference import as_arrays, gradient_error, gradients_of, torch

F = torch.nn.functional


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 1:3] = x[:, :2] * 2
    y[:, 0].add_(x[:, -1])
    y[x > 1] = 5
    return y


def scattered(x):
    index = x.argsort(-1) % 2
    ways = [x.scatter_reduce(-1, index, x, how) for how in ("sum", "mean", "amax")]
    return *ways, x.scatter_add(-1, index, x), x.scatter(-1, index[..., :1], 2.0)


def activations(x):
    names = "relu relu6 gelu silu mish elu selu celu softplus softsign hardswish hardsigmoid"
    names += " hardtanh leaky_relu logsigmoid sigmoid tanh normalize"
    return [getattr(F, name)(y) for name in names.split() for y in (x * 4, x.round() + x - x)]


# Each takes (rows, 4, length).
CASES = {
    "activations": activations,
    "arithmetic": lambda x: (2**x - x.abs().rsqrt() / 3, x.remainder(0.7), x.clamp(-1, 0.5).erf()),
    "ties": lambda x: (x.fmax(x.detach()), x.detach().fmin(x), x.fmax(x.flip(1))),
    "integers": lambda x: (
        (n := (x * 5).long()) // 2,
        n / 2,
        n % 3,
        n.div(3, rounding_mode="trunc"),
        n.byte() > -2,
        n.char() == 257,
    ),
    "promotion": lambda x: (x.float() * torch.arange(x.shape[-1]), (x > 0) * 2.5, (x > 0).sum(1)),
    "scaled halves": lambda x: (x.detach().half() / 64 * torch.tensor(70000.0)).long(),
    "reductions": lambda x: (x.var(1), x.std(0), x.max(-1)[0], x.amin((0, 2)), x.logsumexp(1)),
    "scans": lambda x: (x.cumsum(0), x.cumprod(1), x.norm(dim=-1), x.prod(1), x.argmax()),
    "sizes": lambda x: (x / x.shape[0], x * x.shape[-1] ** -0.5, x[..., : x.shape[-1] // 2]),
    "views": lambda x: (x.mT.flatten(1), x.unflatten(1, (2, 2)), x.repeat(2, 1, 3), x.roll(2, 0)),
    "parts": lambda x: (*x.chunk(2, 1), *x.unbind(1), x.unfold(2, 3, 2), x.flip(0), x.tril(1)),
    "padding": lambda x: [F.pad(x, (2, 1), how) for how in ("constant", "reflect", "circular")],
    "sorting": lambda x: (*x.sort(descending=True), *x.topk(2, 1), x.gather(1, x.argsort(1))),
    "masks": lambda x: (x[x > 0], x.masked_fill(x < 0, 2), torch.where(x > 0, x, 0.5)),
    "assigned": assigned,
    "scattered": scattered,
    "products": lambda x: (torch.einsum("bcl,bdl->bcd", x, x), x.mT @ x, torch.cdist(x, x + 1)),
    "norms": lambda x: (F.group_norm(x, 2), F.instance_norm(x), F.layer_norm(x.mT, (4,))),
    "pooling": lambda x: (F.adaptive_avg_pool1d(x, 3), F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 2)),
    "resizing": lambda x: [
        F.interpolate(x[:, None], scale_factor=2, mode=how) for how in ("nearest", "bilinear")
    ],
    "transposed": lambda x: F.conv_transpose1d(x, x[0, :, :6].reshape(4, 2, 3), None, 2, 1, 1),
    "losses": lambda x: (
        F.mse_loss(x, x.flip(1)),
        F.smooth_l1_loss(x, -x),
        F.binary_cross_entropy_with_logits(x, x.flip(1).sigmoid()),
        F.binary_cross_entropy(x.sigmoid(), (x.flip(1) > 0).double()),
        F.nll_loss(x.log_softmax(1), x.argmin(1)),
        F.kl_div(x.log_softmax(1), x.flip(1).softmax(1), reduction="batchmean"),
        F.cosine_similarity(x, x.flip(1)),
    ),
    "stopped": lambda x: (x * x.detach(), x * x.data, x * torch.no_grad()(torch.sin)(x)),
    "copied": lambda x: (x / x.max().item(), x * x.new_tensor(x), torch.no_grad()(x.double)()),
    "bags": lambda x: (
        F.embedding_bag((x[:, 0] > 0).long(), x[0], padding_idx=1),
        F.embedding_bag(x[0, 0].argsort() % 4, x[0], torch.tensor([0, 2, 2]), mode="sum"),
    ),
    "others": lambda x: (
        *torch.var_mean(x, 1),
        *torch.linalg.slogdet(x[..., :4].inverse()),
        F.adaptive_max_pool2d(x.relu(), (2, 4)),
        F.bilinear(x[..., :2], x[..., :3], x[0, :, :6].reshape(4, 2, 3)),
        torch.einsum("b...,b...->b", x, x),
        x.masked_select(x[:1] > 0),
        x.any(()),
        (x.signbit().long() << 2) + torch.triu_indices(3, 4).sum(),
    ),
}


class Scaled(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.ones(4, 1).double())

    def forward(self, x):
        result = self.function(x * self.weight)
        return [result] if torch.is_tensor(result) else list(result)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_pytorchs(sim, name):
    module, x = Scaled(CASES[name]), np.random.default_rng(0).normal(size=(5, 4, 9))
    fn, params = ol.from_torch(module, x[:2, :, :6])
    wanted = module(torch.tensor(x))
    for found in fn(params, x), ol.Pipeline(sim, fn, params, microbatches=2)(x):
        for ours, theirs in zip(found, as_arrays(wanted), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9, strict=True)

    def loss(p, x):
        return sum(np.sin(y).sum() for y in fn(p, x) if y.dtype.kind == "f") + p["weight"].sum()

    total = sum(y.sin().sum() for y in wanted if y.is_floating_point()) + module.weight.sum()
    _, gradients = ol.Trainer(sim, loss, params, ol.optim.SGD(1), microbatches=2).gradients(x)
    assert gradient_error(gradients, gradients_of(module, total)) < 1e-5
