"""What cannot be traced is refused with the user's line, the actual numbers and a way out."""

import random
import re

import numpy as np
import pytest
import scipy
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from scipy import special

import oarlock as ol
from tests.graph.tables import assert_blames, assert_same, label, run, trainer_of

X = np.arange(12.0).reshape(4, 3)
C = np.ones((5, 2))


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def noise(self):
        return self.rng.normal()


NOISY, RNGS = Noisy(), {"noise": random.Random(0)}


def a_loop_until_it_converges(x):
    while x.max() > 1:
        x = x / 2


def a_loop_that_breaks(x):
    for _ in range(9):
        if (x := x / 2).max() < 1:
            break


def a_check(x):
    if np.isnan(x).any():
        raise ValueError


def a_print(x):
    print(f"{x.sum():.2f}")


def floats_into_integers(x):
    whole = x.astype(int)
    whole += 0.5


def too_many_values(x):
    x[0] = C[0]


def growing_in_place(x):
    row = x[0]
    row += x


REFUSED = [
    # Python needs a value
    (lambda x: x if x.sum() > 0 else -x, "np.where"),
    (a_loop_until_it_converges, "ol.while_loop"),
    (a_loop_that_breaks, "ol.while_loop"),
    (a_check, "check in an @ol.op"),
    (a_print, "ol.debug.print"),
    (lambda x: x[0, 0] > 0 and x[0, 1] > 0, r"Write &, \|"),
    (lambda x: 0 < x[0, 0] < 1, r"\(a < x\) & \(x < b\)"),
    (lambda x: any(x[0] > 0), "np.any"),
    (lambda x: sorted(x[0]), "np.sort"),
    (lambda x: max(x, key=np.sum), "np.argmax"),
    (lambda x: x.tolist(), "call's result"),
    (lambda x: f"{x.sum():.2f}", "@ol.op"),
    (lambda x: f"sum: {x.sum()}", "format it after the call"),
    (lambda x: x * {"0": 2}.get(str(x.argmax()), 1), "makes a text"),
    (lambda x: range(x.argmax()), "ol.while_loop"),
    (lambda x: x[: x.argmax()], "until it runs"),
    (lambda x: [1, 2][x.argmax()], r"np.array\(items\)\[t\]"),
    (lambda x: x.sum(x.argmin()), "until it runs"),
    (lambda x: x.reshape(x.argmax(), -1), "until it runs"),
    (lambda x: len(x[x > 0]), "depends on the data"),
    # NumPy needs the contents
    (lambda x: scipy.fft.dct(x), "scipy's dct.*@ol.op"),
    (lambda x: as_strided(x, (2,), (8,)), "sliding_window_view"),
    # No trace exists
    (lambda x: x.view(int), "view.*@ol.op"),
    (lambda x: x.strides, "sliding_window_view"),
    (lambda x: setattr(x, "shape", -1), "reshape"),
    (lambda x: x.ravel("K"), "'K'"),
    (lambda x: sliding_window_view(x, 2, 1, writeable=True), "slices"),
    (lambda x: np.negative.at(x, 0), r"x\[key\] = negative"),
    (lambda x: np.putmask(x, x > 0, 1), "putmask.*in place.*@ol.op"),
    (lambda x: np.sum(x, 0, None, x[0]), "sum.*in place"),
    (lambda x: np.sum(x, 0, out=C[0]), "from outside the function"),
    (lambda x: np.save("unwritten", x), "writes a file"),
    (lambda x: np.shares_memory(x, x), "other than arrays"),
    (lambda x: np.real_if_close(x * 1j), "data decides the type"),
    (lambda x: np.linalg.eig(x), "fails on samples.*square"),
    # Draws
    (lambda x: x + np.random.normal(size=3), "ol.random"),
    (lambda x: x + random.random(), "ol.random"),
    (lambda x: x + np.random.default_rng().normal(), "ol.random"),
    (lambda x: [x + RNGS["noise"].random() for _ in "ab"], "ol.random"),
    # Shapes
    (lambda x: x + C, r"\(4, 3\) and \(5, 2\)"),
    (lambda x: x @ C, r"\(4, 3\) and \(5, 2\)"),
    (lambda x: np.dot(x, C[:, 0]), r"\(4, 3\) and \(5,\)"),
    (lambda x: np.tensordot(x, C, 1), r"\(4, 3\) and \(5, 2\)"),
    (lambda x: np.einsum("ij,jk", x, C), r"3.*5"),
    (lambda x: np.einsum("ijk", x), "'ijk'.*2 axes"),
    (lambda x: np.concatenate([x, C]), r"\(4, 3\) and \(5, 2\)"),
    (lambda x: np.stack([x, C]), r"\(4, 3\) and \(5, 2\)"),
    (lambda x: x.reshape(5, -1), r"\(4, 3\) into \(5, -1\)"),
    (lambda x: x.reshape(x.shape[0], 2), r"\(4, 3\) into \(4, 2\)"),
    (lambda x: np.broadcast_to(x, (3,)), r"\(4, 3\).*\(3,\)"),
    (lambda x: x.transpose(0), r"\(4, 3\)"),
    (lambda x: x.squeeze(1), r"\(4, 3\)"),
    (lambda x: np.split(x, 3), "4 into 3"),
    (lambda x: x.sum(2), "axis 2"),
    (lambda x: x[:0].max(), r"\(0, 3\)"),
    (lambda x: x[4], "index 4.*size 4"),
    (lambda x: x[0, 0, 0], r"\(4, 3\)"),
    (lambda x: x[C > 0], r"\(5, 2\).*\(4, 3\)"),
    (lambda x: np.linalg.inv(x), r"inv.*\(4, 3\)"),
    (lambda x: sliding_window_view(x, 4, 1), r"\(4,\).*\(4, 3\)"),
    (lambda x: np.partition(x, 3), "3.*size of 3"),
    (lambda x: np.repeat(x, -1), "-1|negative"),
    (lambda x: np.diff(x, -1), "axis=-1"),
    (lambda x: x.mean(where=x), "booleans"),
    (lambda x: np.average(x, 1, C[0]), "3.*2"),
    (lambda x: np.average(x, 1, x[:, :1]), "fits weights"),
    (lambda x: np.average(x, weights=x[0]), "fits weights"),
    (too_many_values, r"\(3,\) and \(2,\)"),
    (growing_in_place, r"\(4, 3\).*\(3,\)"),
    # Dtypes
    (lambda x: x & 1, "float64"),
    (lambda x: -(x > 0), "bool"),
    (lambda x: x[x], "float64"),
    (lambda x: x[0.5], "float64"),
    (lambda x: x + None, "None"),
    (lambda x: x.astype(np.uint8) + 300, "300.*uint8"),
    (floats_into_integers, "float64.*int64"),
]


def assert_says(error, fn, words):
    # Not in the whole message, which quotes the table's line, and so the very words.
    assert re.search(words, error.args[0], re.DOTALL), error.args[0]
    assert_blames(error, fn)


@pytest.mark.parametrize(("fn", "words"), REFUSED, ids=[label(fn) for fn, _ in REFUSED])
def test_a_refusal_has_the_line_and_says_why(sim, fn, words):
    with pytest.raises(ol.TraceError) as caught:
        run(sim, fn, X)
    assert_says(caught.value, fn, words)
    assert "\n" not in caught.value.args[0]  # one fix, and no list


def test_a_stand_in_may_be_printed_and_logged(sim, capsys):
    def fn(x):
        print(f"best: {x.argmax()}", x)
        return x

    assert_same(run(sim, fn, X), X)
    assert capsys.readouterr().out.startswith("best: Traced(int64[]) Traced(float64[")


def test_a_generator_that_is_seeded_in_the_function_is_no_draw(sim):
    def fn(x):
        return x + np.random.default_rng(1).normal(size=3)

    assert_same(run(sim, fn, X), fn(X))


def test_the_line_is_the_innermost_of_the_users(sim):
    def layer(x):
        return x @ C

    with pytest.raises(ol.TraceError) as caught:
        run(sim, lambda x: layer(x + 1), X)
    assert_blames(caught.value, layer)


def test_a_later_bad_shape_shows_its_numbers_and_does_no_harm(cluster):
    pipe = ol.Pipeline(cluster, lambda a, b: a @ b.T)
    for width in (1, 2):
        pipe(X[:, :width], X[:, :width])
    with pytest.raises(ol.TraceError, match=r"\(4, 3\) and \(2, 5\)") as caught:
        pipe(X, C)
    assert isinstance(caught.value, ValueError)
    assert_same(pipe(X, X), X @ X.T)


def test_an_integer_power_that_turns_out_a_float_is_an_error(sim):
    with pytest.raises(ol.OarlockError, match=r"2 \*\* -3.*2\.0"):
        run(sim, lambda x, k: x * 2**-k, X, 3)


def test_the_users_own_exception_arrives_as_it_is(sim):
    with pytest.raises(KeyError, match="missing"):
        run(sim, lambda x: {"x": x}["missing"], X)


def test_a_draw_is_blamed_on_the_line_that_draws(sim):
    with pytest.raises(ol.TraceError, match=r"(?s)ol\.random.*self\.rng\.normal"):
        run(sim, lambda x: x + NOISY.noise(), X)


def test_a_value_kept_from_another_trace_is_refused(sim):
    kept = []
    run(sim, lambda x, keep=kept.append: keep(x) or x, X)
    with pytest.raises(ol.TraceError, match="another trace"):
        run(sim, lambda x: x + kept[0], X)
    with pytest.raises(ol.TraceError, match="after its function has returned"):
        kept[0] + 1


def test_an_undeclared_result_cannot_go_to_numpy(sim):
    with pytest.raises(ol.TraceError, match=r"out=ol\.Spec"):
        run(sim, lambda x: ol.op(lambda v: v)(x) + 1, X)


LOSSES = [
    (lambda w, x: x * w, r"scalar.*\(4, 3\)"),
    (lambda w, x: None, "None"),
    (lambda w, x: np.unwrap(x * w).sum(), "np.unwrap has no gradient.*stop_gradient"),
    (lambda w, x: np.pad(w, 1, "linear_ramp").sum(), "np.pad with .* has no gradient"),
    (lambda w, x: special.j0(x * w).sum(), "j0 has no gradient"),
    (lambda w, x: np.linalg.svd(x * w).U.sum(), "full_matrices=False"),
    (lambda w, x: np.linalg.svdvals(x * w * 1j).sum(), "complex"),
    (lambda w, x: (w * 1j).sum(), "complex"),
    (lambda w, x: ol.Mean(x.sum(), w.sum()), "total / count"),
]


@pytest.mark.parametrize(("fn", "words"), LOSSES, ids=[label(fn) for fn, _ in LOSSES])
def test_a_bad_loss_is_refused(sim, fn, words):
    with pytest.raises(ol.TraceError) as caught:
        trainer_of(sim, fn, np.ones(3)).step(X)
    assert_says(caught.value, fn, words)


def test_a_complex_parameter_is_refused(sim):
    with pytest.raises(ol.TraceError, match="two real ones"):
        trainer_of(sim, lambda w, x: abs(x * w).sum(), np.ones(3, complex)).step(X)
