"""What a body may not change outside its state, since it is traced only once."""

from collections import deque
from functools import partial

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import each, run
from tests.loops.test_scan import PARAMS, X
from tests.oracles import assert_as_plain


def writes_a_parameter(p, x):
    return ol.scan(lambda s, x: (s, np.add(p["b"], 1, out=p["b"])), 0, x)


def rebinds_a_parameter(p, x):
    return ol.scan(lambda s, x: (s, p.update(b=p["b"] + 1)), 0, x)


def writes_what_only_later_steps_read(p, x):
    seen = x[0] * 0
    return ol.scan(lambda s, x: (s + np.add(seen, x, out=seen).sum(), None), 0.0, x)


def counts_in_python(p, x):
    count = 0

    def body(s, x):
        nonlocal count
        count += 1
        return s + count, None

    return ol.scan(body, 0, x)


class Differences:
    def __init__(self):
        self.last = self.table = None

    def step(self, s, x):
        y = x if self.last is None else x - self.last
        self.last = x
        return s, y

    def scaled(self, s, x):
        if self.table is None:
            self.table = np.arange(2)
        return s, x * self.table


def remembers_in_an_object(p, x):
    return ol.scan(Differences().step, 0, x)


def takes_from_a_list(p, x):
    return ol.scan(partial(lambda left, s, x: (s + left.pop(), None), [1, 2, 3, 4, 5]), 0, x)


def counts_in_a_function_that_it_calls(p, x):
    counts = {"steps": 0}

    def count():
        counts["steps"] += 1
        return counts["steps"]

    return ol.while_loop(lambda s: s < 9, lambda s: s + count(), 0)


def reads_its_own_log(p, x):
    history = deque(maxlen=2)
    return ol.scan(lambda s, x: (history.append(x), sum(history)), None, x)


def reads_the_log_afterwards(p, x):
    steps = []
    return ol.scan(lambda s, x: (s + x, steps.append(1)), x[0], x)[0] / len(steps)


def remembers_in_a_new_item(p, x):
    memory = {}
    return ol.scan(lambda s, x: (s, (x - memory.get("last", 0), memory.update(last=x))), 0, x)


def marks_its_first_step(p, x):
    memory = {}
    return ol.scan(lambda s, x: (s, (x if memory else -x, memory.update(begun=True))), 0, x)


def takes_turns(p, x):
    def body(s, x, functions=[np.sin, np.cos]):  # noqa: B006
        functions.reverse()
        return s, functions[0](x)

    return ol.scan(body, 0, x)


@each(
    [
        writes_a_parameter,
        rebinds_a_parameter,
        writes_what_only_later_steps_read,
        counts_in_python,
        remembers_in_an_object,
        takes_from_a_list,
        counts_in_a_function_that_it_calls,
        reads_its_own_log,
        reads_the_log_afterwards,
        remembers_in_a_new_item,
        marks_its_first_step,
        takes_turns,
    ]
)
def test_a_body_cannot_change_what_it_closes_over(sim, fn):
    with pytest.raises(ol.TraceError, match=r"closes over.* in the loop's state"):
        run(sim, fn, X, params=PARAMS)


@pytest.mark.parametrize(
    ("make", "take", "message"),
    [
        (np.random.default_rng, lambda source: source.random(), "changes source.*ol.random"),
        (lambda n: iter(range(n)), next, "the iterator source"),
    ],
)
def test_a_body_cannot_advance_a_generator_or_an_iterator(sim, make, take, message):
    def fn(x):
        source = make(9)
        return ol.scan(lambda s, x: (s, x + take(source)), 0, x)

    with pytest.raises(ol.TraceError, match=message):
        run(sim, fn, X)


def test_a_body_may_fill_a_cache_of_constants(sim):
    assert_as_plain(sim, lambda x: ol.scan(Differences().scaled, 0, x), X, cuts=[(1, 1)])


def test_a_body_may_add_to_a_log(sim):
    log = []
    run(sim, lambda x: ol.scan(lambda s, x: (s + x, log.append(x.ndim)), x[0], x), X)
    assert log == [X.ndim - 1]


def test_a_branch_cannot_change_what_it_closes_over(sim):
    def fn(x):
        scales = np.ones(2)
        return ol.cond(x.sum() > 1e9, lambda: scales.fill(2) or x, lambda: -x) * scales[0]

    with pytest.raises(ol.TraceError, match="a branch changes scales"):
        run(sim, fn, X)
