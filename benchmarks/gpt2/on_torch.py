"""The `transformers` library's own `generate`, with its cache and fused attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel, logging

from benchmarks.gpt2 import CORES, measure
from benchmarks.race import Run
from examples.gpt2_generate import Tokens, download


@contextmanager
def batched() -> Iterator[Run]:
    yield partial(measure, partial(_generate, _model()), download())


@contextmanager
def one_by_one() -> Iterator[Run]:
    model = _model()

    def generate(prompts: list[Tokens], count: int) -> list[Tokens]:
        return [_generate(model, [prompt], count)[0] for prompt in prompts]

    yield partial(measure, generate, download())


def _model() -> PreTrainedModel:
    torch.set_num_threads(CORES)
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(download(), dtype=torch.float32)
    model.generation_config.eos_token_id = None  # every request gets all its tokens
    return model


@torch.inference_mode()
def _generate(model: PreTrainedModel, prompts: list[Tokens], count: int) -> list[Tokens]:
    padded = pad_sequence([*map(torch.tensor, prompts)], True, -1, padding_side="left")
    ids, mask = padded.clamp(min=0), (padded >= 0).long()
    found = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return found[:, -count:].tolist()
