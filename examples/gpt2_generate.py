"""Continue several prompts at once with the published GPT-2 weights, over three devices.

    pip install '.[gpt2]'
    python examples/gpt2_generate.py "A rowing boat is" "The tide turned, and"

Each device reads its own layers from the file, and keeps their keys and values from call to call.
The first run downloads about 350 MB. `--check` compares the tokens and the logits with those of the
`transformers` library, which it needs together with PyTorch; `make gpt2` installs both.
"""

import argparse
import bisect
import json
import math
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

import oarlock as ol

Weights = dict[str, np.ndarray]  # under the checkpoint's own names
Tokens = list[int]

MODEL = "distilbert/distilgpt2"
STAGES, CHUNK, TOLERANCE = 3, 64, 1e-3
PROMPTS = [
    "The best way to cross a river is",
    "The ferry left at dawn, and by noon the island was only a grey line behind the stern rail.",
    "def mean(values):\n    total = sum(values)\n    return",
    "Où est le café? 日本語もあります。 Zwölf Boote liegen im",
]


class GPT2(NamedTuple):
    """Reads the next tokens of one text, and gives the logits of the token that follows them."""

    layers: int
    heads: int
    cuts: tuple[int, ...] = ()  # how many layers come before each stage but the first

    def __call__(self, weights: Weights, ids: np.ndarray) -> np.ndarray:
        with ol.stage(0):
            # Unlike NumPy's, this arange leaves the length open, so a new one needs no new trace.
            positions = ol.carry("read", np.int64(0)) + ol.arange(ids.shape[0])
            ol.copy_cross_scope("read", positions[-1] + 1, to_main_scope=True)
            x = weights["wte.weight"][ids] + weights["wpe.weight"][positions]
        for i in range(self.layers):
            with ol.stage(bisect.bisect(self.cuts, i)):
                normed = layer_norm(weights, f"h.{i}.ln_1", x)
                x = x + attention(weights, f"h.{i}.attn", normed, self.heads)
                x = x + mlp(weights, f"h.{i}.mlp", layer_norm(weights, f"h.{i}.ln_2", x))
        with ol.stage(len(self.cuts)):
            # The embedding table is the output layer too, so the first and last stage both read it.
            return weights["wte.weight"] @ layer_norm(weights, "ln_f", x[-1])


def linear(weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
    x = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def remember(name: str, new: np.ndarray) -> np.ndarray:
    """`new`, after all that earlier chunks and calls gave. It never leaves its device."""
    so_far = np.concatenate([ol.carry(name, new[:, :0]), new], axis=1)
    ol.copy_cross_scope(name, so_far, to_main_scope=True)
    return so_far


def attention(weights: Weights, name: str, x: np.ndarray, heads: int) -> np.ndarray:
    length, width = x.shape
    query, key, value = (
        part.reshape(length, heads, width // heads).swapaxes(0, 1)
        for part in np.split(linear(weights, f"{name}.c_attn", x), 3, axis=-1)
    )
    keys, values = remember(f"{name}.keys", key), remember(f"{name}.values", value)
    positions = ol.arange(keys.shape[1])
    scores = query @ keys.mT / math.sqrt(width // heads)
    scores = np.where(positions[-length:, None] >= positions, scores, -np.inf)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = shares @ values / shares.sum(axis=-1, keepdims=True)
    return linear(weights, f"{name}.c_proj", mixed.swapaxes(0, 1).reshape(x.shape))


def mlp(weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
    x = linear(weights, f"{name}.c_fc", x)
    gelu = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return linear(weights, f"{name}.c_proj", gelu)


def balanced_cuts(config: dict[str, int], stages: int) -> tuple[int, ...]:
    """A token's time goes into reading weights, and the output layer weighs several layers."""
    layers, output = config["n_layer"], config["vocab_size"] / (12 * config["n_embd"])
    # The output layer is never divided, so it may be more than its share.
    share = min((layers + output) / stages, layers / max(stages - 1, 1))
    return tuple(round(stage * share) for stage in range(1, stages))


def download(model: str = MODEL) -> Path:
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        folder = Path(hf_hub_download(model, name)).parent
    return folder


def load(cluster: ol.Cluster, folder: Path, stages: int = STAGES) -> ol.Pipeline:
    config = json.loads((folder / "config.json").read_text())
    stored = ol.open_safetensors(folder / "model.safetensors")  # reads only the names and shapes
    weights = {name.removeprefix("transformer."): lazy for name, lazy in stored.items()}
    model = GPT2(config["n_layer"], config["n_head"], balanced_cuts(config, stages))
    return ol.Pipeline(cluster, model, weights)


def in_chunks(ids: Tokens) -> ol.Microbatches:
    """A stage can then start on one chunk while the stage before it reads the next."""
    return ol.Microbatches([np.array(ids[i : i + CHUNK]) for i in range(0, len(ids), CHUNK)])


def of_last_chunk(logits: np.ndarray) -> np.ndarray:
    """Several chunks give a row each, and a lone one gives its own result."""
    return np.atleast_2d(logits)[-1]


def generate(pipe: ol.Pipeline, prompts: Sequence[Tokens], count: int) -> list[Tokens]:
    """For each prompt, the likeliest next token `count` times. All are in flight together."""
    written: list[Tokens] = [[] for _ in prompts]
    with ExitStack() as stack:
        # A session has a cache of its own, and closing it frees that.
        sessions = [stack.enter_context(pipe.session()) for _ in prompts]
        calls = [s.submit(in_chunks(prompt)) for s, prompt in zip(sessions, prompts, strict=True)]
        for _ in range(count):
            for i, session in enumerate(sessions):
                written[i].append(int(of_last_chunk(calls[i].result()).argmax()))
                if len(written[i]) < count:
                    calls[i] = session.submit(in_chunks(written[i][-1:]))
    return written


def from_transformers(
    folder: Path, prompts: Sequence[Tokens], count: int
) -> tuple[list[Tokens], list[np.ndarray]]:
    """That library's greedy tokens for each prompt, and its logits for the first of them."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None  # `generate` above does not stop there either
    tokens, logits = [], []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        found = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens.append(found.sequences[0, len(prompt) :].tolist())
        logits.append(found.logits[0][0].numpy())
    return tokens, logits


def check(pipe: ol.Pipeline, folder: Path, prompts: Sequence[Tokens], count: int) -> None:
    tokens, logits = from_transformers(folder, prompts, count)
    same = np.equal(generate(pipe, prompts, count), tokens)
    differences = []
    for prompt, expected in zip(prompts, logits, strict=True):
        with pipe.session() as session:
            differences.append(np.abs(of_last_chunk(session(in_chunks(prompt))) - expected))
    worst = np.max(differences)  # which, unlike Python's max, never overlooks a NaN
    print(f"After prompts of {', '.join(str(len(prompt)) for prompt in prompts)} tokens,")
    print(f"{same.sum()} of {same.size} are those of transformers; logits differ by {worst:.1e}")
    if not (same.all() and worst <= TOLERANCE):
        sys.exit(f"all tokens should be the same, and the logits agree to {TOLERANCE:g}")


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Generate text with GPT-2 over three devices.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="or openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=20, help="how many to add (default: 20)")
    parser.add_argument("--check", action="store_true", help="compare with transformers")
    args = parser.parse_args()

    folder = download(args.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
    context = json.loads((folder / "config.json").read_text())["n_positions"]
    room = context - args.tokens
    if args.tokens < 1 or not all(0 < len(prompt) <= room for prompt in prompts):
        parser.error(f"a prompt and --tokens need 1 token each, and at most {context} together")

    with ol.Cluster(cpu=STAGES) as cluster:
        pipe = load(cluster, folder)
        start = time.perf_counter()
        written = generate(pipe, prompts, args.tokens)
        seconds = time.perf_counter() - start
        for prompt, tokens in zip(prompts, written, strict=True):
            print(repr(tokenizer.decode(prompt + tokens)))
        print(f"{np.size(written)} tokens in {seconds:.1f} s, loading and tracing included")
        if args.check:
            # Also the shortest prompt, and one that leaves no position of the context unused.
            longest = np.resize(np.concatenate(prompts), room).tolist()
            check(pipe, folder, [*prompts, longest[:1], longest], args.tokens)


if __name__ == "__main__":
    main()
