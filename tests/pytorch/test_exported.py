"""`transformers` loads what a Trainer exports."""

import numpy as np
import pytest

import oarlock as ol

torch, transformers = map(pytest.importorskip, ["torch", "transformers"])


@pytest.mark.oarlock(devices=2)
@pytest.mark.parametrize(("stages", "dtype"), [(1, torch.float32), (2, torch.bfloat16)])
def test_transformers_loads_an_export(cluster, tmp_path, stages, dtype):
    def loss(params, x):
        total = x.mean()
        for number, value in enumerate(params.values()):
            with ol.stage(number * stages // len(params)):
                total = total + np.sum(value**2)
        return total

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 4, "vocab_size": 5}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.save_pretrained(tmp_path)
    with ol.Trainer(cluster, loss, ol.open_safetensors(tmp_path), ol.optim.SGD(0.25)) as trainer:
        trainer.step(np.ones(2, np.float32))
        trainer.export(tmp_path, dtype=dtype)
    assert len([*tmp_path.glob("*.safetensors")]) == stages
    loaded = type(model).from_pretrained(tmp_path, dtype=dtype).state_dict()
    assert all(torch.equal(loaded[k], (x / 2).to(dtype)) for k, x in model.state_dict().items())
