"""A damaged frame is read as some message, or breaks its edge with a reason."""

import os
import select
import socket
import threading
import tracemalloc
from contextlib import ExitStack, closing, suppress
from unittest import mock

import msgpack
import numpy as np
import pytest

import oarlock as ol
from oarlock.devices.base import limits
from oarlock.devices.base.place import DRIVER, Place
from oarlock.devices.transport import wire
from oarlock.devices.transport.edges import tcp
from oarlock.devices.transport.edges.lane import EMPTY_FRAME, framed, sealed
from oarlock.devices.transport.edges.shared import Inbox, SharedEdge
from tests.damage import chances, damaged, disfigure
from tests.devices.test_channels import TO, Ends, connected
from tests.processes import DEADLINE

DEVICE = Place(0, "cpu:0")
SMALL = [np.ones((2, 3)), np.float32(1), "text", 3, ol.SelectedRows([1], np.ones((1, 2)), 3), {2}]
LARGE = [np.ones(9000), *SMALL]


def disfigured(frame, chance):
    """Sound as msgpack, but not as a message."""
    fields = msgpack.unpackb(frame)
    disfigure(fields, chance)
    return wire.packer()(fields)


class Tap:
    """A TCP edge on socket pairs, with their far ends."""

    def __init__(self, here=DRIVER, there=DEVICE):
        ours, self.far = zip(*(socket.socketpair() for _ in range(tcp.LANES)), strict=True)
        self.woken = threading.Event()
        with mock.patch.object(tcp, "_tune"):
            self.edge = tcp.TcpEdge(here, there, ours, self.woken.set)

    def read(self, *streams):
        """The messages in what the lanes carry, up to the failure that their end brings."""
        for far, stream in zip(self.far, streams, strict=False):
            far.sendall(stream)
        edge, messages = self.edge, []
        self.far[1].close()
        for lane in (edge.lifeline, edge.control):
            while not edge.failure and select.select([lane.fd], [], [], 0)[0]:
                messages += edge.read(lane)
        while edge.frames and not edge.failure:
            assert self.woken.wait(DEADLINE)
            self.woken.clear()
            messages += edge.in_order()
        return messages + edge.in_order()

    def close(self):
        self.edge.close()
        for far in self.far:
            far.close()


@pytest.fixture(scope="module")
def streams():
    """What the three lanes carry for a small message, a large one, and one aside."""
    with closing(Tap(DEVICE, DRIVER)) as tap:
        tap.edge.send(wire.REPLY, 1, ("tag", 2), SMALL)
        tap.edge.send(wire.REPLY, 2, None, LARGE)
        tap.edge.send_aside(wire.STATUS, (True, "busy"))
        head = tap.far[1].recv(8, socket.MSG_WAITALL)
        rest = int.from_bytes(head) // sealed(1) + LARGE[0].nbytes
        bulk = head + tap.far[1].recv(rest, socket.MSG_WAITALL)
        return [tap.far[0].recv(9999), bulk, tap.far[2].recv(9999)]


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 27  # a frame may claim all of a pool, which has half that


def test_any_damage_on_any_lane(streams, little_memory):
    with closing(Tap()) as tap:
        assert [message.call for message in tap.read(*streams)] == [0, 1, 2]
    control, bulk, lifeline = streams
    head, payload = bulk[: -LARGE[0].nbytes], bulk[-LARGE[0].nbytes :]
    for chance in chances(15):
        frame, sizes = wire.unpacked(head[8:])
        others = [wire.packer()((disfigured(frame, chance), sizes)), disfigured(head[8:], chance)]
        for lanes in [
            (damaged(control, chance), bulk, lifeline),
            (framed(disfigured(control[4:-4], chance)), bulk, lifeline),
            (control, damaged(head, chance) + payload, lifeline),
            *((control, sealed(len(x)).to_bytes(8) + x + payload, lifeline) for x in others),
            (control, bulk, damaged(lifeline, chance)),
        ]:
            with closing(Tap()) as tap:
                for message in tap.read(*lanes):
                    assert type(message.kind) is type(message.call) is int
                assert isinstance(tap.edge.failure, ol.OarlockError | ConnectionError | None)


@pytest.mark.parametrize("bit", range(0, 32, 5))
def test_a_flipped_bit_in_a_length_is_not_waited_on(streams, bit):
    length = int.from_bytes(streams[0][:4]) ^ 1 << bit
    with closing(Tap()) as tap:
        assert tap.read(length.to_bytes(4) + streams[0][4:]) == []
        assert str(tap.edge.failure) == "a frame is damaged: a length fails its check"


def test_a_length_past_the_limit_breaks_the_edge(little_memory):
    head = wire.packer()((b"", [sealed(limits.MESSAGE_BYTES.most // 2 + 1)] * 2))
    for bulk in (sealed(1 << 50).to_bytes(8), sealed(len(head)).to_bytes(8) + head):
        with closing(Tap()) as tap:
            assert tap.read(EMPTY_FRAME, bulk) == []
            assert "bytes in a message" in str(tap.edge.failure)


@pytest.mark.parametrize("reader", ["reader", "first"])
def test_the_driver_hears_why_an_edge_broke(reader):
    with closing(Ends(*connected(share_memory=False))) as ends:
        edge = ends.first._tcp[TO] if reader == "reader" else ends.reader._tcp[0]
        edge.control.socket.send(framed(b"\xc1"))
        notice = ends.read(1)[0]
        assert (notice.kind, notice.tag[0]) == (wire.LOST, 0)
        assert "a frame is damaged" in notice.tag[1]


def test_any_damage_in_a_pipe(little_memory):
    for chance in chances(100):
        with ExitStack() as stack:
            inbox = stack.enter_context(closing(Inbox()))
            edge = stack.enter_context(closing(SharedEdge(DEVICE, DRIVER, inbox.pipe, inbox.pipe)))
            edge.send(wire.REPLY, 1, None, chance.choice([SMALL, LARGE, SMALL * 50]))
            sound = os.read(inbox.fd, 1 << 16)
            frame = disfigured(sound[2:], chance)
            said = chance.choice([damaged(sound, chance), len(frame).to_bytes(2) + frame])
            os.write(edge.fd, said)
            with suppress(wire.FrameError):
                inbox.read({0: edge.reader})
            edge.send(wire.REPLY, 2, None, LARGE)
            assert [message.call for message in inbox.read({0: edge.reader})] == [2]
