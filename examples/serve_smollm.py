"""Serve SmolLM2-135M-Instruct through Ray Serve, with streamed tokens and continuous batching.

    pip install '.[serve]'
    python examples/serve_smollm.py
    curl -N 127.0.0.1:8000 --json '{"prompt": "Why do boats float?", "max_tokens": 100}'

Each request has one row of a KV cache, which is written in place on the devices. It asks for one
token at a time, and `serve.batch` gathers those wishes, so requests join and leave between any two
steps. The first run downloads the model (270 MB).
"""

import argparse
import asyncio
import json
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
from pydantic import BaseModel, Field, ValidationError
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import oarlock as ol

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
ROWS, CONTEXT = 8, 1024  # the cache's: requests at once, and tokens of each
CHUNK = 64  # tokens of a prompt that are read between two steps of the others
REREADS = 3  # of a request's tokens, after the cache was lost with a device


class Llama(NamedTuple):
    """Reads `ids` into some rows of the cache, and gives the likeliest next token of each row."""

    layers: int
    heads: int
    shared_heads: int  # of keys and values
    theta: float
    epsilon: float

    def __call__(
        self, p: dict[str, Any], ids: np.ndarray, rows: np.ndarray, at: np.ndarray, seen: np.ndarray
    ) -> np.ndarray:
        """`at` are the tokens' positions. `seen` says which positions each token may look at."""
        table = p["model.embed_tokens"]
        x = table[ids].astype(np.float32)
        size = x.shape[-1] // self.heads
        angles = at[..., None, None] * self.theta ** -(np.arange(0, size, 2) / size)
        turn = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        seen = np.repeat(seen, self.heads // self.shared_heads, 1)[:, None]
        for i in range(self.layers):
            prefix = f"model.layers.{i}."
            own = {name.removeprefix(prefix): p[name] for name in p if name.startswith(prefix)}
            normed = self.norm(x, own["input_layernorm"])
            q, k, v = (
                linear(normed, own[f"self_attn.{name}_proj"]).reshape(*ids.shape, -1, size)
                for name in "qkv"
            )
            own["keys"][rows[:, None], :, at] = rotated(k, *turn)
            own["values"][rows[:, None], :, at] = v
            mixed = self.attention(rotated(q, *turn), own["keys"], own["values"], rows, seen)
            x = x + linear(mixed.reshape(x.shape), own["self_attn.o_proj"])
            normed = self.norm(x, own["post_attention_layernorm"])
            gate, up = (linear(normed, own[f"mlp.{name}_proj"]) for name in ("gate", "up"))
            x = x + linear(ol.nn.silu(gate) * up, own["mlp.down_proj"])
        return linear(self.norm(x[:, -1], p["model.norm"]), table).argmax(-1)

    def norm(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return ol.nn.rms_norm(x, x.shape[-1], gain.astype(x.dtype), self.epsilon)

    def attention(
        self, q: np.ndarray, k: np.ndarray, v: np.ndarray, rows: np.ndarray, seen: np.ndarray
    ) -> np.ndarray:
        """Heads that share their keys count as more queries, so that no key is copied for them."""
        count, length, _, size = q.shape
        k, v = (part[:, :, : seen.shape[-1]] for part in (k, v))
        if count < ROWS:
            k, v = k[rows], v[rows]
        q = q.reshape(count, length, self.shared_heads, -1, size).swapaxes(1, 2)
        mixed = ol.nn.attention(q.reshape(count, self.shared_heads, -1, size), k, v, mask=seen)
        return mixed.reshape(q.shape).swapaxes(1, 2)


def linear(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The weight stays in bfloat16, and is widened as it is read."""
    return x @ weight.astype(x.dtype).T


def rotated(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def load(cluster: ol.Cluster, folder: Path) -> ol.Pipeline:
    config = json.loads((folder / "config.json").read_text())
    keys = "num_hidden_layers num_attention_heads num_key_value_heads rope_theta rms_norm_eps"
    model = Llama(*(config[key] for key in keys.split()))
    stored = ol.open_safetensors(folder / "model.safetensors")
    params = {name.removesuffix(".weight"): lazy for name, lazy in stored.items()}
    # The position after the last takes the writes of the rows that sit a step out.
    shape = ROWS, model.shared_heads, CONTEXT + 1, config["hidden_size"] // model.heads
    for i in range(model.layers):
        for name in ("keys", "values"):
            params[f"model.layers.{i}.{name}"] = ol.Lazy(shape, np.float32, np.zeros)
    return ol.Pipeline(cluster, model, params, restarts=1000)


class Step(NamedTuple):
    """A request's wish for the token that follows these, which begin at position `start`."""

    cache: ol.Session  # that holds those before them
    row: int
    start: int
    tokens: Sequence[int]


def read(cache: ol.Session, step: Step) -> int:
    """Several tokens of one request."""
    at = step.start + np.arange(len(step.tokens))[None]
    seen = np.arange(at.max() + 1) <= at[..., None]
    return int(cache(np.array([step.tokens]), np.array([step.row]), at, seen)[0])


def advance(cache: ol.Session, steps: Sequence[Step]) -> np.ndarray:
    """One token of each, by row. All rows go, since the time goes into reading the weights."""
    ids, at = np.zeros((ROWS, 1), int), np.full((ROWS, 1), CONTEXT)
    for step in steps:
        ids[step.row], at[step.row] = step.tokens, step.start
    seen = np.arange(max(step.start for step in steps) + 1) <= at[..., None]
    return cache(ids, np.arange(ROWS), at, seen)


class Question(BaseModel, extra="forbid", strict=True):
    prompt: str
    max_tokens: int = Field(100, ge=1)


def keep_to_the_nodes_address() -> None:
    """A replica of Serve would open a gRPC port on every interface, and has no setting for that."""
    from ray.serve._private import replica

    if listen := getattr(replica, "add_port_to_grpc_server", None):
        replica.add_port_to_grpc_server = lambda server, _: listen(
            server, f"{ray.util.get_node_ip_address()}:0"
        )


class Chat:
    def __init__(self, folder: Path, devices: int = 1, threads: int = 1) -> None:
        keep_to_the_nodes_address()
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.end = json.loads((folder / "config.json").read_text())["eos_token_id"]
        self.cluster = ol.Cluster(cpu=devices, threads=threads)
        self.pipe = load(self.cluster, folder)
        self.cache = self.pipe.session()
        self.free_rows: asyncio.Queue[int] = asyncio.Queue()
        for row in range(ROWS):
            self.free_rows.put_nowait(row)
        for size in (CHUNK, CHUNK - 1):  # two of each, so that no request waits for a trace
            read(self.cache, Step(self.cache, 0, CHUNK, [0] * size))
            advance(self.cache, [Step(self.cache, 0, size, [0])])

    async def __call__(self, request: Request) -> Response:
        try:
            question = Question.model_validate_json(await request.body())
        except ValidationError as error:
            return PlainTextResponse(str(error), 422)
        tokens = self.tokenizer.encode(CHAT.format(question.prompt)).ids
        if (needed := len(tokens) + question.max_tokens) > CONTEXT:
            problem = f"the prompt and max_tokens come to {needed} tokens, and {CONTEXT} fit"
            return PlainTextResponse(problem, 422)
        return StreamingResponse(self.answer(tokens, question.max_tokens), media_type="text/plain")

    async def answer(self, prompt: list[int], most: int) -> AsyncIterator[str]:
        decoder = DecodeStream(skip_special_tokens=True)  # a character may take several tokens
        async with aclosing(self.generate(prompt, most)) as tokens:
            async for token in tokens:
                if text := decoder.step(self.tokenizer, token):
                    yield text

    async def generate(self, prompt: list[int], most: int) -> AsyncIterator[int]:
        """Serve cancels it if the client disconnects, which frees its row."""
        tokens, start, cache, rereads = [*prompt], 0, self.cache, 0
        row = await self.free_rows.get()
        try:
            while len(tokens) < len(prompt) + most:
                token = await self.take(step := Step(cache, row, start, tokens[start:][:CHUNK]))
                if token is None:
                    start, cache, rereads = 0, self.cache, rereads + 1
                    if rereads > REREADS:
                        raise RuntimeError(f"the cache was lost {rereads} times in this request")
                elif (start := start + len(step.tokens)) == len(tokens):
                    if token == self.end:
                        return
                    tokens.append(token)
                    yield token
        finally:
            self.free_rows.put_nowait(row)

    @serve.batch(max_batch_size=ROWS, batch_wait_timeout_s=0.002)
    async def take(self, steps: list[Step]) -> list[int | None]:
        """None is for a step whose cache is gone."""
        return await asyncio.to_thread(self.run, steps)

    def run(self, steps: list[Step]) -> list[int | None]:
        cache, found = self.cache, {}
        live = [step for step in steps if step.cache is cache]
        try:
            found |= {step.row: read(cache, step) for step in live if len(step.tokens) > 1}
            if single := [step for step in live if len(step.tokens) == 1]:
                tokens = advance(cache, single)
                found |= {step.row: int(tokens[step.row]) for step in single}
        except ol.DeviceLostError:  # the pipeline replaces the device, with all but the cache
            self.cache, found = self.pipe.session(), {}  # which raises if there is no room yet
            cache.close()
        return [found.get(step.row) for step in steps]


def download() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


def start(folder: Path, port: int, devices: int, threads: int) -> None:
    """In the Ray that is initialised. Serve queues what finds no row, and then answers 503."""
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    deployment = serve.deployment(
        Chat,
        max_ongoing_requests=ROWS,
        max_queued_requests=8 * ROWS,
        ray_actor_options={"num_cpus": 0},  # the devices reserve their own
    )
    serve.run(deployment.bind(folder.resolve(), devices, threads))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Serve SmolLM2 on 127.0.0.1.")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000")
    parser.add_argument("--devices", type=int, default=1, help="each holds some of the layers")
    parser.add_argument("--threads", type=int, help="of each device; default: a share of the CPUs")
    parser.add_argument("--model", type=Path, help="a folder with another model of this kind")
    args = parser.parse_args(argv)

    ol.Cluster(cpu=args.devices).close()  # joins RAY_ADDRESS, or starts a Ray for this machine only
    threads = args.threads or max(1, int(ray.cluster_resources()["CPU"]) // args.devices)
    start(args.model or download(), args.port, args.devices, threads)
    print(f"Serving at http://127.0.0.1:{args.port} until Ctrl-C", flush=True)
    with suppress(KeyboardInterrupt):
        threading.Event().wait()
    serve.shutdown()


if __name__ == "__main__":
    main()
