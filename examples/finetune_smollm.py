"""Fine-tune SmolLM2-135M-Instruct, written in plain NumPy, on a text file over two devices.

    pip install '.[smollm]'
    python examples/finetune_smollm.py --text book.txt [--gpu]

Each device reads its own layers from the published file, which the first run downloads (270 MB).
The function marks no stages, so they are chosen for it. `--check` compares every step's loss with
that of `transformers`, which it needs together with PyTorch; `make smollm` installs both.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np

import oarlock as ol

Weights = dict[str, np.ndarray]  # under the checkpoint's own names

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, TOKENS, MICROBATCHES = 4, 128, 4
LEARNING_RATE, TOLERANCE = 1e-4, 1e-3


class Llama(NamedTuple):
    """The loss: how surprised the model is by each token of a row, given those before it."""

    layers: int
    heads: int
    theta: float
    epsilon: float

    @classmethod
    def of(cls, folder: Path) -> "Llama":
        config = json.loads((folder / "config.json").read_text())
        keys = "num_hidden_layers num_attention_heads rope_theta rms_norm_eps"
        return cls(*(config[key] for key in keys.split()))

    def __call__(self, weights: Weights, text: np.ndarray) -> np.floating:
        table = weights["model.embed_tokens.weight"]
        x = ol.embedding(table, text[:, :-1])
        for i in range(self.layers):
            own = _below(weights, f"model.layers.{i}.")
            x = x + self.attention(own, self.norm(x, own["input_layernorm"]))
            x = x + mlp(own, self.norm(x, own["post_attention_layernorm"]))
        scores = self.norm(x, weights["model.norm.weight"]) @ table.T  # the table is tied
        return ol.nn.cross_entropy(scores.reshape(-1, len(table)), text[:, 1:].ravel())

    def norm(self, x: np.ndarray, gain: np.ndarray) -> np.ndarray:
        return ol.nn.rms_norm(x, len(gain), gain, self.epsilon)

    def attention(self, weights: Weights, x: np.ndarray) -> np.ndarray:
        rows, length, width = x.shape
        size = width // self.heads
        q, k, v = (
            (x @ weights[f"self_attn.{name}_proj"].T).reshape(rows, length, -1, size).swapaxes(1, 2)
            for name in "qkv"
        )
        mixed = ol.nn.attention(self.rotated(q), self.rotated(k), v, causal=True)
        return mixed.swapaxes(1, 2).reshape(x.shape) @ weights["self_attn.o_proj"].T

    def rotated(self, x: np.ndarray) -> np.ndarray:
        """Each pair of features turns by an angle that grows with the position."""
        length, size = x.shape[2:]
        angles = np.outer(np.arange(length), self.theta ** -(np.arange(0, size, 2) / size))
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def mlp(weights: Weights, x: np.ndarray) -> np.ndarray:
    gate = ol.nn.silu(x @ weights["mlp.gate_proj"].T)
    return (gate * (x @ weights["mlp.up_proj"].T)) @ weights["mlp.down_proj"].T


def _below(weights: Weights, prefix: str) -> Weights:
    own = (name for name in weights if name.startswith(prefix))
    return {name.removeprefix(prefix).removesuffix(".weight"): weights[name] for name in own}


def download() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


def read_batches(folder: Path, file: Path | None, count: int) -> np.ndarray:
    """Random stretches of the file, or without one of Python's documentation, as token ids."""
    from tokenizers import Tokenizer

    try:
        text = file.read_text("utf-8-sig") if file else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {file} as UTF-8 text: {error}")
    ids = np.array(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    if len(ids) <= TOKENS:
        sys.exit(f"{file} is too short: training needs {TOKENS + 1} tokens, and it has {len(ids)}")
    stretches = np.lib.stride_tricks.sliding_window_view(ids, TOKENS + 1)
    return np.random.default_rng(0).choice(stretches, (count, SEQUENCES))


def make_trainer(cluster: ol.Cluster, folder: Path, **layout: Any) -> ol.Trainer:
    stored = ol.open_safetensors(folder / "model.safetensors")  # reads only the names and shapes
    weights = {name: lazy.astype(np.float32) for name, lazy in stored.items()}
    return ol.Trainer(cluster, Llama.of(folder), weights, ol.optim.AdamW(LEARNING_RATE), **layout)


def transformers_step(folder: Path, compiled: bool = False) -> Callable[[np.ndarray], float]:
    """The same training by that library, with its fused attention and PyTorch's fused AdamW."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def loss_of(text: torch.Tensor) -> torch.Tensor:
        scores = model(text[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(scores.flatten(0, 1), text[:, 1:].flatten())

    forward = torch.compile(loss_of) if compiled else loss_of

    def step(text: np.ndarray) -> float:
        optimizer.zero_grad()
        loss = forward(torch.from_numpy(text))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def check(folder: Path, batches: np.ndarray, losses: list[float]) -> None:
    worst = np.max(np.abs(np.subtract(losses, [*map(transformers_step(folder), batches)])))
    print(f"Over {len(losses)} steps, the loss is within {worst:.1e} of that of transformers")
    if not worst <= TOLERANCE:
        sys.exit(f"the losses should agree to {TOLERANCE:g}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tune SmolLM2 over two devices.")
    parser.add_argument("--text", type=Path, help="default: Python's own documentation")
    parser.add_argument("--steps", type=int, default=20, help="default: 20")
    parser.add_argument("--model", type=Path, help="a folder with another model of this kind")
    parser.add_argument("--gpu", action="store_true", help="train on one GPU")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for a checkpoint at the end")
    parser.add_argument("--check", action="store_true", help="compare with transformers")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")

    folder = args.model or download()
    batches, losses = read_batches(folder, args.text, args.steps), []
    with ol.Cluster(gpu=1) if args.gpu else ol.connect() as cluster:
        trainer = make_trainer(cluster, folder, microbatches=1 if args.gpu else MICROBATCHES)
        for number, batch in enumerate(batches, 1):
            start = time.perf_counter()
            losses.append(trainer.step(batch))
            print(f"step {number:3}  loss {losses[-1]:.4f}  {time.perf_counter() - start:5.1f} s")
        if args.save:
            trainer.save(args.save)
    if args.check:
        check(folder, batches, losses)


if __name__ == "__main__":
    main()
