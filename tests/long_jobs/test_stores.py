"""Checkpoints in an object store."""

import threading

import pytest

import oarlock as ol
from oarlock.checkpoints import patience
from oarlock.fitting import saver
from tests.front_door.saved_runs import bits
from tests.long_jobs.models import batch, trainer_on
from tests.processes import eventually


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    from tests.store import Store

    with Store() as store:
        yield store


@pytest.fixture
def store(server):
    server.prefix, server.sent, server.received, server.failed = None, 0, 0, 0
    yield server
    server.come_back()


@pytest.fixture
def served(cluster, store):
    store.serve(cluster)
    return cluster


@pytest.fixture
def url(tmp_path):
    return f"s3://bucket/team/{tmp_path.name}-{id(tmp_path)}"


def undisturbed(steps):
    return trainer_on(ol.Simulator(2)).fit(batch, steps=steps, progress=False)


@pytest.mark.parametrize("fault", ["busy", "cut"])
def test_an_outage_ends_no_job(served, store, url, fault, caplog):
    def end_outage():
        eventually(lambda: caplog.text.count("waiting for s3://") > len(outages) - 1)
        store.come_back()

    def progress(steps, _):
        if steps in (1, 5):  # before a save in the background, and before the last
            assert eventually(lambda: store.fault is None)
            store.fault = fault
            outages.append(threading.Thread(target=end_outage))
            outages[-1].start()

    outages = []
    with trainer_on(served) as trainer:
        losses = trainer.fit(batch, steps=5, checkpoint=url, every=2, progress=progress)
        assert losses == undisturbed(5) and trainer.load(url) == {"batches": 5}
    assert store.failed >= 2 and "restart" not in caplog.text


@pytest.mark.parametrize("cause", ["deadline", "patience"])
def test_training_goes_on_without_the_checkpoints_of_a_long_outage(
    served, store, url, caplog, monkeypatch, cause
):
    def progress(steps, _):
        if steps == 1:
            store.fault = "busy"
            trainer.deadline = 1 if cause == "deadline" else None
        if steps == 4:
            store.come_back()
            trainer.deadline = None

    monkeypatch.setattr(patience, "OUTAGE_SECONDS", 0 if cause == "patience" else 90)
    with trainer_on(served) as trainer:
        losses = trainer.fit(batch, steps=5, checkpoint=url, every=2, progress=progress)
        assert losses == undisturbed(5) and trainer.load(url) == {"batches": 5}
    assert "going on without a checkpoint" in caplog.text and "restart" not in caplog.text


def test_an_outage_without_end_is_an_error_and_no_reason_to_go_back(sim, store, url, monkeypatch):
    def progress(steps, _):
        store.fault = "busy" if steps >= 2 else None

    monkeypatch.setattr(patience, "OUTAGE_SECONDS", 0)
    monkeypatch.setattr(saver, "UNSAVED_SECONDS", -1)
    with pytest.raises(ol.CheckpointError, match="out of reach"):
        trainer_on(sim).fit(batch, steps=9, checkpoint=url, every=2, progress=progress)
    store.come_back()
    read = store.system.__class__._cat_file

    async def failing(system, path, **options):
        if "step-00000002" in path:
            raise ConnectionResetError
        return await read(system, path, **options)

    monkeypatch.setattr(store.system.__class__, "_cat_file", failing)
    store.system.clear_instance_cache()
    with pytest.raises(ol.CheckpointError, match=r"step-00000002.*out of reach"):
        trainer_on(sim).fit(batch, steps=9, checkpoint=url, progress=False)
    store.system.clear_instance_cache()


@pytest.mark.parametrize("verb", ["save", "export"])
def test_a_save_honours_the_deadline(served, store, url, verb):
    with trainer_on(served) as trainer:
        losses = [trainer.step(batch(0))]
        trainer.save(url, extra=1)
        trainer.deadline = 0.3
        with store.away("hung"):
            with pytest.raises(ol.StuckError, match=r"(?s)deadline of 0\.3 s.*s3://"):
                getattr(trainer, verb)(url)
            trainer.deadline = None
            assert [*losses, trainer.step(batch(1))] == undisturbed(2)
        assert trainer.load(url) == 1


def test_no_bucket_is_made(sim, store):
    trainer, before = trainer_on(sim), [*store.buckets_made]
    for write in (trainer.save, trainer.export, lambda x: trainer.fit([batch(0)], checkpoint=x)):
        with pytest.raises(ol.CheckpointError, match="bucket does not exist"):
            write("s3://mistyped/run")
    assert store.buckets_made == before


def test_rights_to_the_prefix_are_enough(sim, store, url):
    store.prefix = f"{url.removeprefix('s3://bucket/')}/"
    trainer = trainer_on(sim, frozen=["0"])
    assert trainer.load(url, missing_ok=True) is None
    sim.kill(0, step=3)
    trainer.fit(batch, steps=4, checkpoint=url, every=2, keep=1, progress=False)
    trainer.export(f"{url}/model")
    assert trainer_on(sim).load(url) == {"batches": 4}
    assert [name.rpartition("/")[2] for name in store.system.ls(url)] == ["model", "step-00000004"]
    with pytest.raises(ol.CheckpointError, match=r"AccessDenied|Forbidden"):
        trainer.save("s3://bucket/elsewhere")


def test_frozen_weights_are_sent_once_and_a_lazy_load_moves_each_byte_once(served, store, url):
    options = {"width": 400, "layers": 8, "is_lazy": True, "frozen": lambda path, _: path != "0"}
    layer = 400 * 400 * 8
    with trainer_on(served, **options) as first, trainer_on(served, **options) as second:
        first.step(batch(0, 400))
        first.save(f"{url}/first")
        store.received = 0
        first.save(f"{url}/second")
        assert store.received < 3.1 * layer
        store.system.rm(f"{url}/first", recursive=True)
        store.sent = 0
        second.load(f"{url}/second")
        assert 10 * layer < store.sent < 10.1 * layer
        assert bits(second.params()) == bits(first.params())
