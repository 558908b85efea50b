"""Run the published distilgpt2 weights, in plain NumPy, as a pipeline of three stages.

    pip install 'oarlock[gpt2]'
    python examples/distilgpt2.py "A rowing boat is"

The first run downloads about 350 MB. `--check` compares the logits with those of the
`transformers` library, which it needs together with PyTorch; `make gpt2` installs both.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import oarlock as ol

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Weights = dict[str, np.ndarray]  # under the checkpoint's own names

MODEL = "distilbert/distilgpt2"
STAGES, MICROBATCHES = 3, 3
TOLERANCE = 1e-3
CHECK_PROMPTS = [
    "The ferry left at dawn, and by noon the island was only a grey line behind the stern rail.",
    "def mean(values):\n    total = sum(values)\n    return total / len(values)  # may be 0",
    "In 1905 the town had 3,412 inhabitants, two bakeries, a sawmill and no railway station.",
    "Où est le café? 日本語もあります。 Zwölf Boote liegen im Hafen.",
    "Q: Why does a rower face backwards?\nA: Because pulling is easier than pushing, I suppose.",
]
# Rows and tokens: one micro-batch, uneven ones, even ones, and the model's whole context.
CHECK_SHAPES = [(1, 1), (5, 7), (3, 20), (4, 130), (2, 1024)]


class GPT2(NamedTuple):
    """The architecture. Calling it with weights and token ids gives the logits."""

    layers: int
    heads: int

    def __call__(self, weights: Weights, ids: np.ndarray) -> np.ndarray:
        with ol.stage(0):
            x = weights["wte.weight"][ids] + weights["wpe.weight"][: ids.shape[1]]
        for i in range(self.layers):
            with ol.stage(i * STAGES // self.layers):
                normed = layer_norm(weights, f"h.{i}.ln_1", x)
                x = x + attention(weights, f"h.{i}.attn", normed, self.heads)
                x = x + mlp(weights, f"h.{i}.mlp", layer_norm(weights, f"h.{i}.ln_2", x))
        with ol.stage(STAGES - 1):
            # The embedding table is the output layer too, so the first and last stage both read it.
            return layer_norm(weights, "ln_f", x) @ weights["wte.weight"].T


def linear(weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
    x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attention(weights: Weights, name: str, x: np.ndarray, heads: int) -> np.ndarray:
    rows, length, width = x.shape
    query, key, value = (
        part.reshape(rows, length, heads, width // heads).swapaxes(1, 2)
        for part in np.split(linear(weights, f"{name}.c_attn", x), 3, axis=-1)
    )
    # Unlike NumPy's, this arange leaves the length open, so that one trace serves a growing text.
    position = ol.arange(length)
    scores = query @ key.mT / math.sqrt(width // heads)
    scores = np.where(position[:, None] >= position, scores, -np.inf)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = shares @ value / shares.sum(axis=-1, keepdims=True)
    return linear(weights, f"{name}.c_proj", mixed.swapaxes(1, 2).reshape(x.shape))


def mlp(weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
    x = linear(weights, f"{name}.c_fc", x)
    gelu = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return linear(weights, f"{name}.c_proj", gelu)


def download() -> tuple[GPT2, Weights, "Tokenizer"]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {
        name.removeprefix("transformer."): value
        for name, value in stored.items()
        if not name.endswith(".attn.bias")  # causal masks, which `attention` makes for itself
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return GPT2(config["n_layer"], config["n_head"]), weights, tokenizer


def greedy(pipe: ol.Pipeline, prompt: list[int], count: int) -> list[int]:
    """The prompt, followed by the likeliest next token `count` times."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(pipe(np.array([ids]))[0, -1].argmax()))
    return ids


def differences(pipe: ol.Pipeline, tokenizer: "Tokenizer") -> Iterator[float]:
    """For each of the check's batches, how far the worst logit is from that of `transformers`."""
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = [tokenizer.encode(prompt).ids for prompt in CHECK_PROMPTS]
    for rows, length in CHECK_SHAPES:
        ids = np.array([np.resize(prompt, length) for prompt in prompts[:rows]])  # cut or repeated
        with torch.inference_mode():
            expected = reference(torch.from_numpy(ids)).logits.numpy()
        difference = float(np.abs(pipe(ids) - expected).max())
        print(f"{rows} x {length:4} tokens: {difference:.2e}")
        yield difference


def judge(found: list[float]) -> None:
    worst = np.max(found)  # which, unlike Python's max, never overlooks a NaN
    print(f"Largest absolute difference from transformers: {worst:.2e}")
    if not worst <= TOLERANCE:
        sys.exit(f"the logits should agree to {TOLERANCE:g}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run distilgpt2 over three stages.")
    parser.add_argument("prompt", nargs="?", default="The best way to cross a river is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add (default: 20)")
    parser.add_argument("--check", action="store_true", help="compare with transformers")
    args = parser.parse_args()

    model, weights, tokenizer = download()
    prompt = tokenizer.encode(args.prompt).ids
    room = len(weights["wpe.weight"]) - args.tokens
    if not 0 < len(prompt) <= room:
        parser.error(f"the prompt has {len(prompt)} tokens; it needs 1, and {max(room, 0)} fit")

    with ol.Cluster(cpu=STAGES) as cluster:
        pipe = ol.Pipeline(cluster, model, weights, microbatches=MICROBATCHES)
        print(tokenizer.decode(greedy(pipe, prompt, args.tokens)).rstrip())
        if args.check:
            judge(list(differences(pipe, tokenizer)))


if __name__ == "__main__":
    main()
