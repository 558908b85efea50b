import asyncio
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import numpy as np
import psutil
import pytest

import oarlock as ol
from tests.devices.test_ray_start import is_loopback
from tests.examples.tiny_smollm import LAYERS, WORDS, write_model
from tests.processes import DEADLINE, Script, eventually, running

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
LENGTHS = [1, 2, 5, 64, 65, 150, 3, 9, 30, 7, 12]  # more than there are rows
PROMPTS = [np.random.default_rng(n).integers(2, WORDS, n).tolist() for n in LENGTHS]


@pytest.fixture(scope="module")
def example():
    for module in ("fastapi", "tokenizers"):
        pytest.importorskip(module, reason="needs the extra `serve`")
    from examples import serve_smollm

    return serve_smollm


@pytest.fixture(scope="module")
def folder(example, tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = write_model(tmp_path_factory.mktemp("model"))
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def plain(example, folder):
    """Greedy tokens by plain calls, each of which reads the whole text into an empty cache."""
    stored = ol.open_safetensors(folder / "model.safetensors")
    params = {name.removesuffix(".weight"): np.asarray(lazy) for name, lazy in stored.items()}
    for name in (f"model.layers.{i}.{part}" for i in range(LAYERS) for part in ("keys", "values")):
        params[name] = np.zeros((1, 2, example.CONTEXT, 4), np.float32)

    def generate(prompt, most, end=1):
        tokens, model = [*prompt], example.Llama(LAYERS, 4, 2, 100, 1e-5)
        for _ in range(most):
            at, seen = np.arange(len(tokens))[None], np.tri(len(tokens), dtype=bool)[None]
            if (token := model(params, np.array([tokens]), np.array([0]), at, seen)[0]) == end:
                break
            tokens.append(int(token))
        return tokens[len(prompt) :]

    return generate


@pytest.fixture
def chat(example, folder, monkeypatch):
    monkeypatch.setattr(ol, "Cluster", lambda cpu, threads: ol.Simulator(cpu))
    replica = mock.Mock(**{"_deployment_config.max_ongoing_requests": example.ROWS})
    monkeypatch.setattr(example.serve, "get_replica_context", lambda: replica)  # for serve.batch
    monkeypatch.setattr(example, "keep_to_the_nodes_address", lambda: None)
    return example.Chat(folder, devices=2)


def test_the_model_is_that_of_transformers(plain, folder, torch):
    transformers = pytest.importorskip("transformers", reason="needs the extra `peers`")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    found = model.generate(torch.tensor([PROMPTS[8]]), max_new_tokens=20, do_sample=False)
    assert found[0, -20:].tolist() == plain(PROMPTS[8], 20, end=None)


def test_requests_join_and_leave_a_batch_and_outlive_a_device(example, chat, plain, monkeypatch):
    batches, advance = [], example.advance

    def noted(cache, steps):
        batches.append(len(steps))
        if len(batches) == 6:
            chat.cluster.kill(0)
        return advance(cache, steps)

    async def answer(prompt, most):
        return [token async for token in chat.generate(prompt, most)]

    async def serve():
        left = asyncio.create_task(answer(PROMPTS[0], 500))
        answers = asyncio.gather(*map(answer, PROMPTS, range(4, 100)))
        while not (batches or left.done()):
            await asyncio.sleep(0)
        assert left.cancel()
        return await answers

    chat.end = None
    monkeypatch.setattr(example, "advance", noted)
    assert asyncio.run(serve()) == [plain(p, most, None) for most, p in enumerate(PROMPTS, 4)]
    assert max(batches) == chat.free_rows.qsize() == example.ROWS
    assert [event.device for event in chat.cluster.trace if event.kind == "fault"] == ["cpu:0"]


def test_the_service_comes_back_after_a_replacement_has_failed(example, chat, plain):
    def run():
        return chat.run([example.Step(chat.cache, 0, 0, PROMPTS[2])])

    chat.cluster.kill(0)
    no_room = mock.patch.object(chat.pipe, "session", side_effect=ol.DeviceLostError("cpu:0", ""))
    with no_room, pytest.raises(ol.DeviceLostError):
        run()
    assert [run(), run()] == [[None], plain(PROMPTS[2], 1, None)]


def test_the_command_serves_on_loopback_and_outlives_its_clients(example, folder, plain):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]

    def ask(**question):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)
        connection.request("POST", "/", json.dumps(question))
        return closing(connection)

    def answer(**question):
        with ask(**question) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def expected(prompt, most):
        tokens = plain(tokenizer.encode(example.CHAT.format(prompt)).ids, most)
        return 200, tokenizer.decode(tokens)

    tokenizer = example.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [" ".join(f"w{token}" for token in prompt) for prompt in PROMPTS]
    source = "import runpy; runpy.run_path('examples/serve_smollm.py', run_name='__main__')"
    with Script(source, "--model", folder, "--port", port) as script:
        while "until Ctrl-C" not in script.line(100):
            pass
        endless = next(p for p in prompts if len(expected(p, 100)[1].split()) == 100)
        for _ in range(example.ROWS + 1):  # each would keep a row
            with ask(prompt=endless, max_tokens=800) as connection:
                response = connection.getresponse()
                assert response.chunked and response.read(1) == b"w"
        with ThreadPoolExecutor(len(prompts)) as threads:
            answers = [*threads.map(lambda prompt: answer(prompt=prompt, max_tokens=9), prompts)]
        assert answers == [expected(prompt, 9) for prompt in prompts]
        for question, reason in [({}, "prompt"), ({"prompt": "", "max_tokens": 1024}, "1024 fit")]:
            status, text = answer(**question)
            assert status == 422 and reason in text

        started = script.descendants()
        pids = {process.pid for process in (script.process, *started)}
        sockets = [s for s in psutil.net_connections("inet") if s.pid in pids]
        assert port in {s.laddr.port for s in sockets}
        assert [s for s in sockets if not is_loopback(s.laddr)] == []
        script.interrupt()
        assert script.status() == 0 and 'serve_smollm.py", line' not in script.errors()
        assert eventually(lambda: not running(started))
