"""A Ray Data dataset is a source of batches."""

import pytest

from tests.processes import Script

pytest.importorskip("pyarrow", reason="Ray Data needs it")


def test_fit_and_map_take_a_dataset():
    source = """
        import numpy as np, oarlock as ol, ray.data

        with ol.Cluster(cpu=1) as cluster:
            dataset = ray.data.from_numpy(np.repeat([1.0, 2.0], [256, 4]))
            loss = lambda w, rows: np.mean(w * rows["data"])
            trainer = ol.Trainer(cluster, loss, 1.0, ol.optim.SGD(0))
            losses = trainer.fit(dataset, steps=3, progress=False)
            results = ol.Pipeline(cluster, lambda rows: rows["data"]).map(dataset)
            assert (losses, [*map(len, results)]) == ([1, 2, 1], [256, 4])
    """
    with Script(source) as script:
        assert script.status() == 0, script.errors()
