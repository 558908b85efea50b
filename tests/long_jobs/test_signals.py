"""SIGTERM to a device, to all of a job's processes, and to a job whose source blocks."""

import os
import signal
import threading
from contextlib import suppress

import numpy as np
import psutil
import pytest

import oarlock as ol
from oarlock.fitting import ending
from tests.front_door.saved_runs import batch, bits, trainer_on, undisturbed
from tests.processes import Gate, Script, eventually, running


@pytest.mark.usefixtures("actors")
def test_sigterm_to_a_busy_device_is_a_lost_device(tmp_path, caplog):
    def strike():
        assert gate.reached()
        os.kill(pid, signal.SIGTERM)
        gate.open()

    gate = Gate(tmp_path)
    with ol.Cluster(cpu=1) as cluster:
        pid = cluster.devices[0].pid
        threading.Thread(target=strike).start()
        trainer = ol.Trainer(cluster, lambda w, x: np.mean(w * gate.op(x)), 1.0, ol.optim.SGD(1))
        losses = trainer.fit([np.ones(2)] * 3, checkpoint=tmp_path / "run", progress=False)
    assert losses == [1, 0, -1] and "restart 1 of at most 3: device cpu:0 is lost" in caplog.text


def test_sigterm_to_every_process_still_saves(sim, tmp_path):
    source = """
        import itertools, sys, time
        import oarlock as ol
        from tests.front_door.saved_runs import batch, trainer_on

        def batches():
            yield from map(batch, range(4))
            print("waiting")
            time.sleep(100)

        with ol.Cluster(cpu=2) as cluster:
            trainer_on(cluster).fit(batches(), checkpoint=sys.argv[1], progress=False)
    """
    with Script(source, tmp_path) as script:
        assert script.line() == "waiting"
        for process in [*(processes := script.descendants()), script.process]:  # as systemd does
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert script.status() == signal.SIGTERM  # by Ray's handler
        assert "SIGTERM: ending, with step 4 saved" in script.errors()
        assert eventually(lambda: not running(processes))
    (trainer := trainer_on(sim)).load(tmp_path)
    assert bits(trainer.params()) == undisturbed(4)[1]


@pytest.mark.parametrize("progress", [False, lambda *_: None], ids=["ahead", "between steps"])
@pytest.mark.parametrize("blocks", [True, False])
def test_a_source_is_left_only_if_it_blocks(sim, tmp_path, monkeypatch, progress, blocks):
    def batches():
        yield from map(batch, range(3))
        signal.raise_signal(signal.SIGTERM)
        threading.Event().wait(100 * blocks)
        yield from map(batch, range(3, 6))

    monkeypatch.setattr(ending, "_SOURCE_SECONDS", 0 if blocks else 100)
    trainer, source, seen = trainer_on(sim), batches(), []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(trainer_on(sim).load(tmp_path)))
    try:
        losses = trainer.fit(source, steps=6, checkpoint=tmp_path, progress=progress)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [{"batches": len(losses)}] and len(losses) in ([3] if blocks else [3, 4])
    source = map(batch, range(6)) if blocks else source
    losses += trainer.fit(source, steps=6, checkpoint=tmp_path, progress=False)
    assert losses == undisturbed(6)[0]
