"""What the TCP edge adds to a channel's promises: whom it admits, and how it breaks."""

import socket
from contextlib import ExitStack, closing, suppress
from unittest import mock

import numpy as np
import psutil
import pytest

import oarlock as ol
from oarlock.devices.transport import wire
from oarlock.devices.transport.edges import handshake
from oarlock.devices.transport.edges.arena import Arena
from oarlock.devices.transport.edges.handshake import Listener, dial
from tests.clusters import training
from tests.devices.test_channels import TO, Ends, connected
from tests.processes import DEADLINE, descriptors

SECRET = b"s" * 32
LARGE = 100_000  # float64s, which take the bulk lane


@pytest.fixture
def tcp():
    with closing(Ends(*connected(share_memory=False))) as ends:
        yield ends


@pytest.fixture
def listener():
    with closing(Listener(3, "127.0.0.1", None, SECRET)) as listener:
        yield listener


def heard_until_dropped(connection):
    """How many bytes came. A challenge has 32, and a proof as many again."""
    heard = b""
    with suppress(ConnectionError):
        while more := connection.recv(100):
            heard += more
    return len(heard)


def test_strangers_are_dropped_and_hold_up_nobody(monkeypatch):
    monkeypatch.setattr(handshake, "_MOST_UNPROVEN", 4)
    with ExitStack() as stack:

        def intrude(step, results):
            for endpoint in results["listen"].values() if step == "dial" else ():
                for said in [b"", b"GET / HTTP/1.1\r\n\r\n", *[b""] * 5, b"\xff" * 5000]:
                    stranger = stack.enter_context(socket.create_connection(endpoint[1:], DEADLINE))
                    stranger.sendall(said)
                assert heard_until_dropped(stranger) <= 32

        ends = stack.enter_context(closing(Ends(*connected(False, before=intrude))))
        assert ends.carry("still") == "still"


def test_both_ends_must_know_the_secret_and_mean_the_same_rank(listener):
    with dial(listener.endpoint, SECRET, 1, 2) as ours, listener.take(1, 2) as theirs:
        assert ours.getsockname() == theirs.getpeername()
    for to, secret in [(listener.endpoint, b"stale"), (listener.endpoint._replace(rank=4), SECRET)]:
        with pytest.raises(ConnectionError, match="secret"):
            dial(to, secret, 1, 2)
        with pytest.raises(KeyError):
            listener.take(1, 2)


def test_a_recorded_hello_is_no_use_again(listener, monkeypatch):
    said, sendall = [], socket.socket.sendall
    with monkeypatch.context() as patch:
        patch.setattr(
            socket.socket, "sendall", lambda s, data: said.append(data) or sendall(s, data)
        )
        dial(listener.endpoint, SECRET, 1, 0).close()
    listener.take(1, 0).close()
    assert SECRET not in said[0]
    with socket.create_connection(listener.endpoint[1:], DEADLINE) as again:
        again.sendall(said[0])
        assert heard_until_dropped(again) <= 32
    with pytest.raises(KeyError):
        listener.take(1, 0)


def listening(pid=None):
    connections = psutil.Process(pid).net_connections()
    return {c.laddr for c in connections if c.status == psutil.CONN_LISTEN}


def test_ports_keep_to_their_range_and_close_once_the_peers_have_come():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        low, seen, before = taken.getsockname()[1], {}, listening()
        with closing(Ends(*connected(False, (low, low + 20), lambda _, r: seen.update(r)))):
            assert [low < e.port <= low + 20 for e in seen["listen"].values()] == [True, True]
            assert listening() == before
        with pytest.raises(ol.OarlockError, match=f"cannot listen .* from {low} to {low}"):
            connected(False, (low, low))


def test_small_and_large_messages_keep_their_order_and_bits(tcp):
    sizes = np.random.default_rng(0).choice([0, 1, 8192, 8193, LARGE, 20 * LARGE], 60)
    for number, size in enumerate(sizes):
        array = np.arange(size) + number
        tcp.first.send(TO, wire.EVENT, number, "x" * (300_000 * (number % 7 == 0)), [array, array])
        array[:] = -1
    for number, message in enumerate(tcp.read(len(sizes))):
        assert message.call == number
        for array in message.values:
            assert np.array_equal(array, np.arange(sizes[number]) + number)
            assert not array.flags.writeable


def test_a_large_value_that_is_held_or_unsent_is_never_overwritten(tcp):
    buffers = [tcp.first.buffer(TO, (LARGE,), float, 8 * LARGE) for _ in range(3)]
    for number, buffer in enumerate(buffers):
        buffer[:] = number
    views = [tcp.carry(np.full(LARGE, 9.0 + number))[5::2] for number in range(5)]
    assert [set(tcp.carry(buffer)) for buffer in buffers] == [{0}, {1}, {2}]
    assert [set(view) for view in views] == [{9 + number} for number in range(5)]


def test_an_arena_reuses_a_free_block_and_drops_an_idle_one():
    arena = Arena("an edge")
    first, held = (arena.empty((100,), np.uint8, 100) for _ in range(2))
    memory, held[:] = first.base, 7
    del first
    assert arena.empty((90,), np.uint8, 90).base is memory
    arena.trim()
    arena.trim()
    assert arena.empty((90,), np.uint8, 90).base not in (memory, held.base)
    with pytest.raises(MemoryError, match=f"{1 << 60} bytes on an edge"):
        arena.empty((1 << 60,), np.uint8, 1 << 60)


def test_a_broken_edge_is_reported_after_the_last_words_and_closing_releases_all():
    before = set(descriptors().values())
    ends = Ends(*connected(share_memory=False))
    ends.carry(np.ones(LARGE))
    ends.first.send(TO, wire.FAILED, 1, "last words")
    ends.first.reset()
    said, *notices = ends.read(3)
    assert said.tag == "last words"
    assert [(m.kind, m.tag[0]) for m in notices] == [(wire.LOST, 0)] * 2  # also seen by cpu:1
    for _ in range(3):
        ends.reader.send(0, wire.EVENT, 1, None, [np.ones(LARGE)])
    ends.close()
    assert set(descriptors().values()) <= before


def test_a_large_value_that_cannot_be_written_breaks_the_edge(tcp):
    tcp.first._tcp[TO]._bulk = mock.Mock(**{"sendall.side_effect": TimeoutError("timed out")})
    tcp.first.send(TO, wire.EVENT, 1, None, [np.ones(LARGE)])
    (notice,) = tcp.read(1)[:1]
    assert notice.kind == wire.LOST


def test_actors_that_share_no_memory_give_the_same_bits(actors, monkeypatch):
    monkeypatch.setenv("OARLOCK_PORTS", "23000-23099")
    with ol.Cluster(cpu=2, threads=1, share_memory=False) as cluster:
        found = training.outcome(training.trainer_on(cluster))
        pipe = ol.Pipeline(cluster, lambda x: (x + 1,) * 2)
        results = [result for n in range(3) for result in pipe(np.full(LARGE, n))]
        results[0] += 9  # they lie where they arrived, and are still the caller's own
        assert [set(result) for result in results] == [{10}, {1}, {2}, {2}, {3}, {3}]
        for device in cluster.devices:
            assert not any("oarlock-pool" in target for target in descriptors(device.pid).values())
            connections = psutil.Process(device.pid).net_connections()
            assert any(23000 <= connection.laddr.port <= 23099 for connection in connections)
            assert {address.ip for address in listening(device.pid)} <= {
                "127.0.0.1",
                "::ffff:127.0.0.1",
            }
    assert found == training.outcome(training.trainer_on(actors))
