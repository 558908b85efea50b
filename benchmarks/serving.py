"""Serving: eight requests at once to the SmolLM2 example over HTTP, on two cores.

The peer is `transformers` in float32, which is given the eight as one batch and has no server. The
time includes reading the prompts, and both must write the same text.
"""

import http.client
import json
import socket
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from benchmarks.race import Contender, Lap, Run, among, per_second, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome

CORES, NEW_TOKENS = 2, 64
# Each has a longer answer than that.
PROMPTS = [
    "Explain in detail why boats float.",
    "Write a long story about a ferry that leaves at dawn and never reaches the island.",
    "List ten things to pack for a week of rowing, with a reason for each.",
    "Describe how tides work, step by step.",
    "Write a Python function that merges two sorted lists, and explain each of its lines.",
    "What are the differences between a river, a canal and a lake? Give many examples.",
    "Write a letter to a friend about learning to sail.",
    "Give me a full recipe for fish soup.",
]
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.serving:served", True),
    "batched": Contender("transformers, in one batch", "benchmarks.serving:batched"),
}
TARGET = Target(CONTENDERS["batched"].label, [0.8])


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps = race(chosen, [NEW_TOKENS], rounds)
    texts = {tuple(lap.results) for own in laps.values() for lap in own[NEW_TOKENS]}
    assert len(texts) == 1, f"the answers differ: {texts}"
    cases = [f"{len(PROMPTS)} requests"]
    return outcome("tokens a second", cases, per_second(chosen, laps), TARGET, rates=True)


def _measure(generate: Callable[[int], list[str]], count: int) -> Lap:
    generate(4)
    start = time.perf_counter()
    texts = generate(count)
    return Lap((time.perf_counter() - start) / (len(PROMPTS) * count), texts)


@contextmanager
def served() -> Iterator[Run]:
    from ray import serve

    from examples import serve_smollm

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]

    def ask(count: int, prompt: str) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/", json.dumps({"prompt": prompt, "max_tokens": count}))
            return connection.getresponse().read().decode()

    try:
        serve_smollm.start(serve_smollm.download(), port, devices=1, threads=CORES)
        with ThreadPoolExecutor(len(PROMPTS)) as clients:
            yield partial(_measure, lambda count: [*clients.map(partial(ask, count), PROMPTS)])
    finally:
        serve.shutdown()


@contextmanager
def batched() -> Iterator[Run]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    from examples.serve_smollm import CHAT, download

    torch.set_num_threads(CORES)
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(download(), dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(download(), padding_side="left")

    @torch.inference_mode()
    def generate(count: int) -> list[str]:
        batch = tokenizer([*map(CHAT.format, PROMPTS)], padding=True, return_tensors="pt")
        found = model.generate(**batch, max_new_tokens=count, do_sample=False)[:, -count:]
        assert tokenizer.eos_token_id not in found, "an answer has ended early"
        return tokenizer.batch_decode(found)

    yield partial(_measure, generate)
