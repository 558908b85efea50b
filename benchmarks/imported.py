"""Imported: AdamW steps of unmodified `transformers` models in float32, with all cores to each.

All are in training mode, so DistilBERT has its dropout and ResNet-18 its batch statistics. Times do
not depend on the weights, so those are random, and only the configurations are downloaded.
"""

import statistics
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from benchmarks.race import Contender, Lap, Run, among, in_a_fresh_process, medians, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome

STEPS, RATE = 5, 1e-4  # after the first two
CASES = {
    "smollm": "SmolLM2-135M, 4 \N{MULTIPLICATION SIGN} 128 tokens",
    "distilbert": "DistilBERT, 16 \N{MULTIPLICATION SIGN} 128 tokens",
    "resnet": "ResNet-18, 16 images of 224 \N{MULTIPLICATION SIGN} 224",
}
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.imported:start", True, (True,)),
    "transformers": Contender("PyTorch", "benchmarks.imported:start", True, (False,)),
    "channels-last": Contender(
        "PyTorch, channels last", "benchmarks.imported:start", True, (False, True)
    ),
}
TARGET = Target("PyTorch", [1, 1, 1 / 1.2])


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps = race(chosen, [*CASES], rounds)
    for case in CASES:  # before any update, and with no dropout
        losses = [lap.results[0] for by_case in laps.values() for lap in by_case[case]]
        np.testing.assert_allclose(losses, losses[0], rtol=1e-4)
    figures = {chosen[name].label: medians(laps[name]) for name in laps}
    return outcome("seconds", [*CASES.values()], figures, TARGET)


def start(is_ours: bool, channels_last: bool = False) -> AbstractContextManager[Run]:
    return nullcontext(lambda case: in_a_fresh_process(_turn, case, is_ours, channels_last))


def model_and_batch(case: str) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers as hf

    torch.manual_seed(0)
    if case == "smollm":
        config = hf.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M", use_cache=False)
        ids = torch.randint(config.vocab_size, (4, 128))
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        return model, {"input_ids": ids, "labels": ids}
    if case == "distilbert":
        model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig())
        mask = (torch.arange(128) < torch.randint(64, 129, (16, 1))).long()
        batch = {"input_ids": torch.randint(30000, (16, 128)) * mask, "attention_mask": mask}
        return model, batch | {"labels": torch.randint(2, (16,))}
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "num_labels": 1000}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))
    batch = {"pixel_values": torch.randn(16, 3, 224, 224), "labels": torch.randint(1000, (16,))}
    return model, batch


def _turn(case: str, is_ours: bool, channels_last: bool) -> Lap:
    import torch

    import oarlock as ol

    model, batch = model_and_batch(case)
    if is_ours:
        fn, params = ol.from_torch(model.train(), **batch)
        with ol.Cluster(cpu=1) as cluster:
            optimizer = ol.optim.AdamW(RATE)
            trainer = ol.Trainer(cluster, lambda p, b: fn(p, **b)["loss"], params, optimizer)
            return _timed(trainer.evaluate(batch), lambda: trainer.step(batch))

    model = model.to(memory_format=torch.channels_last) if channels_last else model
    adamw = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step() -> None:
        adamw.zero_grad()
        model(**batch).loss.backward()
        adamw.step()

    first = model.eval()(**batch).loss.item()
    model.train()
    return _timed(first, step)


def _timed(first_loss: float, step: Callable[[], object]) -> Lap:
    """A step of ours returns before its update, which the next one then waits for."""
    ends = []
    for _ in range(2 + STEPS):
        step()
        ends.append(time.perf_counter())
    return Lap(statistics.median(np.diff(ends)[1:]), [first_loss])
