import codecs
import re
import runpy
from contextlib import nullcontext

import numpy as np
import pytest

import oarlock as ol
from examples import byte_transformer as demo
from oarlock.devices.base import tree

TEXT = "Row, row, naïve café crew,\n[bold]gently[/red] down the stream.\n" * 3


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\S+) +[\d,]+ tokens/s\n", output)]


@pytest.fixture
def params():
    return demo.initial_params(np.random.default_rng(0))


def test_the_loss_falls_on_real_actors(actors, monkeypatch, capsys):
    monkeypatch.setattr(ol, "connect", lambda: nullcontext(actors))
    monkeypatch.setattr("sys.argv", [demo.__file__, "--steps", "30"])
    runpy.run_path(demo.__file__, run_name="__main__")
    output = capsys.readouterr().out
    assert "Python's documentation, on cpu:0 and cpu:1" in output
    losses = losses_in(output)
    assert len(losses) == demo.REPORTS + 1
    assert losses[0] == pytest.approx(np.log(256), abs=0.3)
    assert losses[-1] < losses[0] - 1.5
    assert output.partition("learnt to write:")[2].strip()


def test_it_trains_on_a_file_and_prints_the_sample_literally(
    simulated, tmp_path, capsys, monkeypatch
):
    path = tmp_path / "song.txt"
    path.write_bytes(TEXT.encode())
    monkeypatch.setattr(demo, "sample", lambda *_: b"[/red]a\x1b[2J\r\xc2\x9b\xff\n\xc3\xa9")
    demo.main(["--text", str(path), "--steps", "6"])
    output = capsys.readouterr().out
    assert f"{len(TEXT.encode())} bytes of {path}" in output
    assert losses_in(output)[-1] < losses_in(output)[0]
    assert output.endswith("[/red]a [2J  \né\n")


def test_the_pipeline_has_the_plain_loss_and_stays_in_float32(sim, params):
    batch = next(demo.batches(TEXT.encode(), np.random.default_rng(0)))
    trainer = ol.Trainer(sim, demo.cross_entropy, params, ol.optim.SGD(0.1), microbatches=3)
    loss, gradients = trainer.gradients(*batch)
    plain = demo.cross_entropy(params, *batch)
    assert loss == pytest.approx(plain, rel=1e-5)
    assert {leaf.dtype.name for leaf in [plain, *tree.flatten(gradients)[0]]} == {"float32"}


def test_the_model_cannot_see_the_byte_it_predicts(params):
    one, other = demo.predict(params, np.array([list(b"oars"), list(b"oarx")]))
    np.testing.assert_allclose(one[:3], other[:3], atol=1e-5)
    assert not np.allclose(one[3], other[3], atol=1e-2)


def test_the_rate_warms_up_and_ends_at_zero_when_the_time_is_spent():
    budget = demo.Budget(seconds=10, steps=None)
    assert 0 < budget.learning_rate(0) < budget.learning_rate(1000) == demo.PEAK_RATE
    budget.note(steps=1000, seconds=5)
    assert budget.learning_rate(1000) == pytest.approx(demo.PEAK_RATE / 2)
    budget.note(steps=2000, seconds=11)
    assert (budget.spent, budget.learning_rate(2000)) == (1, 0)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_file_reads_like_a_clean_one(tmp_path, mark, line_end):
    path = tmp_path / "song.txt"
    path.write_bytes(mark + TEXT.replace("\n", line_end).encode())
    assert demo.read_text(path) == TEXT.encode()


def test_the_shortest_text_makes_a_batch(tmp_path):
    path, text = tmp_path / "song.txt", TEXT.encode()[: demo.CONTEXT + 1]
    path.write_bytes(text)
    tokens, targets = next(demo.batches(demo.read_text(path), np.random.default_rng(0)))
    assert (tokens[0].tobytes(), targets[0].tobytes()) == (text[:-1], text[1:])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        ("déjà vu".encode("cp1252"), "save it as UTF-8.* 0xe9 in position 1"),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (b"x" * demo.CONTEXT, f"is too short.* it has {demo.CONTEXT}"),
    ],
)
def test_an_unusable_file_is_one_line_of_error(simulated, tmp_path, content, cause):
    path = tmp_path / "song.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=cause) as caught:
        demo.main(["--text", str(path)])
    assert str(path) in caught.value.code
    assert "\n" not in caught.value.code


@pytest.mark.parametrize("option", ["--steps=0", "--seconds=-1", "--seconds=nan"])
def test_a_budget_of_nothing_is_refused(simulated, option, capsys):
    with pytest.raises(SystemExit):
        demo.main([option])
    assert "must be above 0" in capsys.readouterr().err
