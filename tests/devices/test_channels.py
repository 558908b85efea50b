"""What every channel promises, and how the shared one treats its memory."""

import errno
import mmap
import os
import threading
import time
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oarlock as ol
from oarlock.devices.base.place import DRIVER, places
from oarlock.devices.simulator.network import SimulatedChannel
from oarlock.devices.transport.edges.pool import discard
from oarlock.devices.transport.process_channel import ProcessChannel, link
from oarlock.devices.transport.wire import EVENT, opened
from tests.processes import DEADLINE, descriptors, eventually, memfds

TO = DRIVER.rank
MIB = 1 << 20


class Ends:
    """Two devices that send, and the driver, which reads."""

    def __init__(self, first, second, reader):
        self.first, self.second, self.reader = first, second, reader

    def read(self, count):
        messages, end = [], time.monotonic() + DEADLINE
        while len(messages) < count:
            assert time.monotonic() < end, f"{len(messages)} of {count} messages arrived"
            # As in a device's loop, where what found no room is sent.
            assert self.first.receive() == self.second.receive() == []
            self.reader.wait(0.01)
            messages += self.reader.receive()
        return messages

    def carry(self, value):
        self.first.send(TO, EVENT, 1, None, [value])
        return opened(self.read(1)[0].values[0])

    def close(self):
        for channel in (self.first, self.second, self.reader):
            channel.close()


def connected(share_memory=True, ports=None, before=lambda step, results: None):
    channels = {place.rank: ProcessChannel(place) for place in (*places(2), DRIVER)}
    results = {}

    def everyone(step, args):
        before(step, results)
        results[step] = {rank: getattr(channels[rank], step)(*args[rank]) for rank in args}
        return results[step]

    try:
        link(channels, everyone, share_memory, ports)
    except BaseException:
        Ends(*channels.values()).close()
        raise
    return [*channels.values()]


@pytest.fixture
def shared():
    with closing(Ends(*connected())) as ends:
        yield ends


@pytest.fixture
def tcp():
    with closing(Ends(*connected(share_memory=False))) as ends:
        yield ends


@pytest.fixture(params=["shared", "tcp", "simulated"])
def ends(request):
    if request.param != "simulated":
        return request.getfixturevalue(request.param)
    network = ol.Simulator(2)._world.network
    return Ends(*(SimulatedChannel(rank, network) for rank in (0, 1, TO)))


@pytest.fixture
def memory():
    """The bytes in the memfds that were made during the test."""
    earlier = memfds()
    return lambda: sum(size for inode, size in memfds().items() if inode not in earlier)


@pytest.mark.parametrize("rows", [0, 2, 2000])
def test_arrays_keep_their_dtype_shape_and_values(ends, rows):
    base = np.arange(rows * 6).reshape(rows, 6) % 100
    dtypes = ["?", "u1", "i8", "f2", "f4", ">f8", "c16", "U3", "M8[s]", "m8[s]", "O", "i4,f4"]
    arrays = [base.astype(dtype) for dtype in dtypes]
    arrays += [base.T, base[::-1, ::2], np.broadcast_to(1.5, base.shape), np.array(2.5)]
    for array in arrays:
        arrived = ends.carry(array)
        assert type(arrived) is np.ndarray
        assert_array_equal(arrived, array, strict=True)


def test_other_values_keep_their_type(ends):
    values = [
        "\udc80",
        -(1 << 63) - 1,
        None,
        True,
        3,
        1 << 80,
        2.5,
        1j,
        "",
        "long" * 5000,
        b"bytes",
        (),
        (0, "f8", (), b""),
    ]
    values += [np.float32(1.5), np.float64(1.5), np.bool_(True), np.timedelta64(3, "s")]
    values += [[1, {"a": {2}}], range(3)]
    for value in values:
        arrived = ends.carry(value)
        assert (type(arrived), arrived) == (type(value), value)


def test_objects_arrive(ends):
    rows = ends.carry(ol.SelectedRows([4, 1], np.ones((2, 500)), 5))
    assert (rows.rows.tolist(), rows.value.sum(), rows.height) == ([4, 1], 1000, 5)
    assert ends.carry(lambda x: x + 1)(1) == 2
    assert ends.carry(np.ma.array([1, 2], mask=[0, 1])).sum() == 1


def test_a_message_keeps_its_fields_however_many_values_it_has(ends):
    ends.second.send(TO, EVENT, 7, ("tag", (1,)), [np.full(i, i) for i in range(300)])
    (message,) = ends.read(1)
    assert (message.sender, message.kind, message.call) == (1, EVENT, 7)
    assert message.tag == ("tag", (1,))
    assert [value.tolist() for value in message.values] == [[i] * i for i in range(300)]


def test_every_size_around_a_page_arrives(ends):
    for size in [*range(1000, 1050), *range(3950, 4150), *range(8100, 8200)]:
        assert ends.carry("x" * size) == "x" * size
        assert ends.carry(np.full(size, 7, np.uint8)).tobytes() == b"\7" * size


@pytest.mark.parametrize("size", [2, 20_000])
def test_an_array_arrives_read_only_and_apart_from_its_source(ends, size):
    array = np.ones(size)
    ends.first.send(TO, EVENT, 1, None, [array])
    array[:] = 2
    (arrived,) = ends.read(1)[0].values
    assert (arrived == 1).all()
    assert not arrived.flags.writeable


def test_sends_never_block_and_each_senders_order_holds(ends):
    def payload(i):
        return np.full([1, 100, 1000][i % 3], i)

    for i in range(1500):  # many times what a pipe holds, while nobody reads
        ends.first.send(TO, EVENT, i, None, [payload(i)])
        ends.second.send(TO, EVENT, i, None, [payload(i)])
    messages = ends.read(3000)
    for sender in (0, 1):
        assert [m.call for m in messages if m.sender == sender] == list(range(1500))
    assert all(np.array_equal(m.values[0], payload(m.call)) for m in messages)


def test_a_value_that_is_held_even_by_a_view_is_never_overwritten(ends):
    views = [ends.carry(np.full(5000, i))[1:][::2] for i in range(50)]
    buffers = [memoryview(ends.carry(np.full(5000, i))) for i in range(50)]
    for _ in range(50):
        ends.carry(np.full(5000, -1))
    assert [set(view) for view in views] == [{i} for i in range(50)]
    assert [set(buffer) for buffer in buffers] == [{i} for i in range(50)]


def test_a_buffer_is_delivered_and_not_handed_out_twice(ends):
    ends.carry(None)
    buffers = [ends.first.buffer(TO, (50, 100), np.float32, 20_000) for _ in range(3)]
    for i, buffer in enumerate(buffers):
        buffer[:] = i
    for _ in range(2):
        assert [np.unique(ends.carry(buffer)).tolist() for buffer in buffers] == [[0], [1], [2]]


def test_an_unpicklable_value_is_refused_and_nothing_is_sent(ends):
    with pytest.raises(TypeError, match="pickl") as caught:
        ends.first.send(TO, EVENT, 1, None, [np.ones(5000), threading.Lock()])
    assert isinstance(caught.value, ol.OarlockError)
    assert ends.carry("next") == "next"


def test_a_held_value_survives_the_growth_of_its_memory(shared):
    early = shared.carry(np.full(5000, 3))
    assert shared.carry(np.ones(70 * MIB, np.uint8)).all()
    shared.carry(np.full(5000, 4))
    assert (early == 3).all()


def test_a_sender_that_waits_is_woken_by_room(shared):
    for i in range(1000):
        shared.first.send(TO, EVENT, i, "x" * 500)
    shared.first.receive()
    waiting = threading.Thread(target=shared.first.wait, args=[None], daemon=True)
    waiting.start()
    waiting.join(0.05)
    assert waiting.is_alive()
    assert shared.reader.receive()
    waiting.join(DEADLINE)
    assert not waiting.is_alive()


def test_memory_is_reused(shared, memory):
    for i in range(100):
        assert shared.carry(np.full(MIB, i, np.uint8))[-1] == i
    assert MIB <= memory() < 4 * MIB


def test_discarded_memory_is_freed_at_once_and_its_block_can_be_used_again(shared, memory):
    kept, value = (shared.carry(np.full(MIB, i, np.uint8)) for i in (1, 2))
    discard(value)
    assert MIB <= memory() < 1.1 * MIB
    del value
    assert (shared.carry(np.full(MIB, 3, np.uint8)) == 3).all() and (kept == 1).all()


def test_a_refused_message_holds_no_memory(shared, memory):
    for _ in range(20):
        with pytest.raises(TypeError):
            shared.first.send(TO, EVENT, 1, None, [np.ones(MIB, np.uint8), threading.Lock()])
    assert memory() < 4 * MIB


@pytest.mark.parametrize("holes", ["work", "fail", "are unknown"])
def test_idle_memory_is_given_back_but_held_memory_is_not(shared, memory, monkeypatch, holes):
    if holes == "fail":  # as under gVisor
        monkeypatch.setattr(mmap, "MADV_REMOVE", 12345)
    elif holes == "are unknown":
        monkeypatch.delattr(mmap, "MADV_REMOVE")
    discard(shared.carry(np.ones(MIB, np.uint8)))  # as a device does with a parameter
    monkeypatch.setattr("oarlock.devices.transport.process_channel.TRIM_SECONDS", 0.05)
    kept, *dropped = [shared.carry(np.full(MIB, i + 1, np.uint8)) for i in range(8)]
    assert memory() >= 8 * MIB
    del dropped

    def trimmed():
        shared.first.trim()
        return memory() < 2 * MIB

    assert eventually(trimmed)
    assert (kept == 1).all()
    assert all((shared.carry(np.full(MIB, 9, np.uint8)) == 9).all() for _ in range(3))


def test_memory_is_shared_on_a_python_that_was_built_without_memfds(shared, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert shared.carry(np.ones(12_345, np.uint8)).sum() == 12_345


@pytest.mark.parametrize(
    "failing",
    ["oarlock.devices.transport.edges.memfd.create", "os.ftruncate", "os.posix_fallocate"],
)
def test_running_out_of_memory_names_the_edge_and_the_size(shared, failing):
    shared.carry(None)
    before, full = len(descriptors()), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with mock.patch(failing, side_effect=full):
        for attempt in (
            lambda: shared.first.send(TO, EVENT, 1, None, [np.ones(12_345, np.uint8)]),
            lambda: shared.first.buffer(TO, (12_345,), np.uint8, 12_345),
        ):
            with pytest.raises(ol.OarlockError, match=r"12345 bytes.*cpu:0 -> driver"):
                attempt()
    assert len(descriptors()) <= before + 2  # one memfd and its map, however many attempts failed
    assert shared.carry(np.ones(12_345, np.uint8)).sum() == 12_345


def test_sending_to_the_dead_is_harmless_and_closing_releases_all():
    before = set(descriptors().values())
    first, second, reader = connected()
    kept = Ends(first, second, reader).carry(np.ones(5000))
    reader.close()
    for sender in (first, second):  # one had reached it before, and one had not
        for _ in range(200):
            sender.send(TO, EVENT, 1, "x" * 500, [np.zeros(5000)])
        sender.close()
    assert (kept == 1).all()
    del kept
    assert set(descriptors().values()) <= before
