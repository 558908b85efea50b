"""coalesce_tensor: Paddle's layouts and contents, and views that write through."""

import numpy as np
import pytest

import oarlock as ol
from tests.graph.tables import each, run
from tests.handles.paddle_results import array, assert_stored, cases
from tests.oracles import assert_as_plain, assert_gradients, assert_same_tree

CASES = cases("coalesce")
A, B = np.arange(6.0).reshape(2, 3), np.array([10.0, 20.0])


def paddles(inputs, earlier, attrs):
    with ol.stage(0):
        inputs = [x.copy() for x in inputs]
    with ol.stage(1):
        views, fused = ol.coalesce_tensor(inputs, outputs=earlier, **attrs)
    with ol.stage(2):
        before = [view.copy() for view in views], fused.copy()
        fused[:] = ol.arange(fused.shape[0])
        return *before, [view.ravel()[0] for view in views]


def inputs_of(case):
    earlier = case["previous_outputs"]
    return list(map(array, case["inputs"])), earlier and list(map(array, earlier))


def assert_matches(case, views, fused, offsets):
    assert offsets == case["offsets"]
    assert [list(view.shape) for view in views] == case["output_shapes"]
    want = np.full(case["fused_numel"], case["fused_fill"] or 0, case["dtype"])
    for view, start, stored in zip(views, case["offsets"], case["outputs"] or (), strict=False):
        assert_stored(view, stored)
        want[start : start + view.size] = view.ravel()
    np.testing.assert_array_equal(fused, want, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_paddles_results_in_a_plain_call(case):
    assert_matches(case, *paddles(*inputs_of(case), case["attrs"]))


def test_paddles_results_across_devices(cluster):
    with ol.Pipeline(cluster, paddles) as pipe:
        for case in CASES:
            assert_matches(case, *pipe(*inputs_of(case), ol.static(case["attrs"])))


def fuse(*inputs):
    return ol.coalesce_tensor(inputs, copy_data=True, align_size=32)


def test_views_lie_in_the_buffer_and_not_in_the_inputs():
    views, fused = fuse(A.T, B[::-1])
    assert fused.tolist() == [0, 3, 1, 4, 2, 5, 0, 0, 20, 10, 0, 0]
    assert all(np.shares_memory(view, fused) and view.flags.c_contiguous for view in views)
    assert not np.shares_memory(fused, A)


def to_the_buffer(a, b, fused):
    fused *= 2
    fused[1] = -1


def to_a_view(a, b, fused):
    a += 1
    b[0] = a[1, 2]


def to_a_view_of_a_view(a, b, fused):
    a[:, 1:][:, 0] = b


def to_both_in_turn(a, b, fused):
    head = fused[:3]
    a[0] = a[1] * b[0]
    fused[8:10] += head[1:]
    np.multiply(a, b[:, None], out=a)
    b -= head[:2]


def from_several_stages(a, b, fused):
    with ol.stage(0):
        a[0] = 7
    with ol.stage(1):
        fused += a.sum()
    with ol.stage(2):
        b *= a[0, 0]


WRITES = [to_the_buffer, to_a_view, to_a_view_of_a_view, to_both_in_turn, from_several_stages]


@each(WRITES)
def test_a_write_shows_in_both(sim, fn):
    def writing(a, b):
        views, fused = fuse(a, b)
        earlier = views[0] + 0
        fn(*views, fused)
        return views, fused, earlier, a

    flat = np.array([*A.ravel(), 0, 0, *B, 0, 0])
    fn(*(views := [flat[:6].reshape(2, 3), flat[8:10]]), flat)
    assert_as_plain(sim, writing, A, B, want=(views, flat, A, A), cuts=[(1, 1)])


@each([*WRITES, lambda a, b, fused: None])
def test_gradients_through_views_and_buffer(sim, fn):
    def loss(params, x):
        (a, b), fused = fuse(params["a"], params["b"])
        fn(a, b, fused)
        return np.mean(np.sin(x @ a.T) * b) + np.sum(np.cos(fused))

    x = np.linspace(0, 1, 12).reshape(4, 3)
    assert_gradients(sim, loss, {"a": A / 9, "b": B / 30}, x, cuts=[(2, 2)])


def test_each_call_gets_a_new_buffer(sim):
    def fn(b):
        (view,), fused = ol.coalesce_tensor([ol.Spec((2,), float)], use_align=False)
        view += b
        return fused

    pipe = ol.Pipeline(sim, fn)
    assert_same_tree([pipe(B), pipe(B)], [B, B])


def test_sizes_may_change_or_depend_on_the_data(sim):
    def fn(a, b):
        views, fused = fuse(a, b[b > 15], b.sum())
        fused += 1
        return views, fused

    pipe = ol.Pipeline(sim, fn)
    for rows in (2, 3, 5, 0):
        batch = np.ones((rows, 3)), np.arange(rows) * 10.0
        assert_same_tree(pipe(*batch), fn(*batch))


def test_views_of_a_split_batch_are_its_rows(sim):
    def fn(a, b):
        (a, b), _ = fuse(a, b)
        return a * b[:, None]

    assert_as_plain(sim, fn, A, B, want=A * B[:, None])


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [0] * 8),
        ({"set_constant": True, "constant": 0.1}, [0.1] * 8),
        ({"persist_output": True}, [0] * 8),
        ({"persist_output": True, "outputs": [None, B]}, [0] * 6 + [10, 20]),
        ({"persist_output": True, "outputs": [A.ravel(), ol.Spec((2,), float)]}, [*range(6), 0, 0]),
        ({"outputs": [A, B]}, [0] * 8),
    ],
)
def test_inputs_with_no_memory_yet(sim, options, want):
    def fn(b):
        return ol.coalesce_tensor([ol.Spec((2, 3), float), b], use_align=False, **options)

    want = np.array(want, float)
    assert_as_plain(sim, fn, B, want=([want[:6].reshape(2, 3), want[6:]], want), cuts=[(1, 1)])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.float16, np.complex128])
def test_any_dtype_can_share_one_layout(sim, dtype):
    def fn(a, b):
        layout = {"align_size": 16, "user_defined_size_of_dtype": 4}
        views, fused = ol.coalesce_tensor([a, b], set_constant=True, constant=1, **layout)
        views[1][...] = 0
        return fused

    want = np.array([1] * 8 + [0, 0, 1, 1], dtype)
    assert_as_plain(sim, fn, A.astype(dtype), B.astype(dtype), want=want, cuts=[(1, 1)])


def test_a_slot_rounds_down_but_never_below_its_array():
    views, fused = ol.coalesce_tensor([A, B], copy_data=True, align_size=7)
    assert_same_tree((views, fused), ([A, B], np.append(A, B)))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "at least one"),
        (A, {}, "list of inputs"),
        ([A, None], {}, "input 1 .*None"),
        ([A, B.astype(np.float32)], {}, "input 1 has dtype float32, not float64"),
        ([A, ol.SelectedRows([0], B[None], 3)], {}, "input 1 .*SelectedRows"),
        ([A, ol.Spec((2,), float)], {"copy_data": True}, "input 1 .*no data"),
        ([ol.Spec((None, 2), float)], {}, r"\(None, 2\)"),
        ([A], {"user_defined_size_of_dtype": 0}, "not 0"),
        ([A], {"user_defined_size_of_dtype": -2}, "not -2"),
        ([A], {"align_size": 2.5}, "not 2.5"),
        ([A], {"set_constant": True, "constant": "1"}, "not '1'"),
        ([A.astype(np.int8)], {"set_constant": True, "constant": 300}, "300 .*int8"),
        ([A], {"outputs": [A, B]}, "1 inputs, but 2 outputs"),
        ([A], {"persist_output": True, "outputs": [B]}, r"\(2,\), not \(2, 3\)"),
        ([A], {"persist_output": True, "outputs": [A > 0]}, "bool, not float64"),
    ],
)
def test_bad_input(sim, inputs, options, message):
    with pytest.raises(ol.OarlockError, match=message) as caught:
        ol.coalesce_tensor(inputs, **options)
    assert isinstance(caught.value, ValueError | TypeError)
    with pytest.raises(ol.TraceError, match=message):
        run(sim, lambda x: ol.coalesce_tensor(inputs, **options), B)
