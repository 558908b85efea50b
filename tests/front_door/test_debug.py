"""`ol.debug.print` shows real values, and changes nothing."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import assert_same, gathers, run, trainer_of

X = np.arange(4.0)


def printed(capsys):
    return capsys.readouterr().out.splitlines()


def test_each_micro_batch_prints_its_rows_in_each_call(cluster, capsys):
    def fn(x):
        with ol.stage(0):
            h = x + 1
            ol.debug.print("h = {}", h)
        with ol.stage(1):
            return h * 2

    with ol.Pipeline(cluster, fn, microbatches=2) as pipe:
        name = cluster.devices[0].name
        for _ in range(2):
            assert_same(pipe(X), 2 * X + 2)
            assert printed(capsys) == [
                f"[{name}, micro-batch 0] h = [1. 2.]",
                f"[{name}, micro-batch 1] h = [3. 4.]",
            ]
        assert not gathers(pipe)


def test_a_loss_prints_the_whole_batchs_value_once(cluster, capsys):
    def loss(w, x):
        value = np.mean(w * x)
        ol.debug.print("{:.2f} at {w}", value, w=w)
        return value

    options = {"microbatches": 2, "replicas": 2}
    assert trainer_of(cluster, loss, 2.0, **options).gradients(X) == (3, 1.5)
    (line,) = printed(capsys)
    assert line.endswith(", whole batch] 3.00 at 2.0")


def test_lines_come_in_the_order_of_the_code_and_of_a_loops_steps(sim, capsys):
    def step(total, x):
        ol.debug.print("step {}", total)
        return total + x, None

    def fn(x):
        ol.debug.print("start")
        total, _ = ol.scan(step, np.float64(0), x)
        ol.debug.print("{0[total]} of {1} {2}", {"total": total}, x.shape[0], "rows")

    run(sim, fn, X)
    got = [line.partition("] ")[2] for line in printed(capsys)]
    fn(X)
    assert got == printed(capsys)
    assert got[-2:] == ["step 3.0", "6.0 of 4 rows"]


def test_a_branch_prints_only_if_it_runs(sim, capsys):
    def loud(x):
        ol.debug.print("taken {}", x)
        return x

    with ol.Pipeline(sim, lambda x: ol.cond(x.sum() > 0, loud, np.negative, x)) as pipe:
        pipe(-X)
        assert not printed(capsys)
        pipe(X)
        assert len(printed(capsys)) == 1


def test_the_format_stays_text(sim, capsys):
    text = "'\"); raise SystemExit  # \\ {{}} é\nmicro"
    with ol.Pipeline(sim, lambda x: ol.debug.print(text + "{}", x[1])) as pipe:
        pipe(X)
        assert "SystemExit" not in pipe.explain()
    assert capsys.readouterr().out.endswith(f"] {text.format()}1.0\n")


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: ol.debug.print(x), "first argument is a format"),
        (lambda x: ol.debug.print("{} {}", x), "does not fit 1 value"),
        (lambda x: ol.debug.print("{", x), "does not fit"),
        (lambda x: ol.debug.print("{:.2f}", x), "unsupported format"),
    ],
)
def test_a_bad_format_is_an_error_with_its_line(sim, fn, words):
    with pytest.raises(ol.OarlockError, match=rf"(?s){words}.*test_debug\.py"):
        run(sim, fn, X)
