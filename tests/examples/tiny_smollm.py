import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

WORDS, WIDTH, HIDDEN, LAYERS = 20, 16, 24, 2


def write_model(folder):
    """A tiny random model, stored as the real one is."""
    shapes = {"model.embed_tokens": (WORDS, WIDTH), "model.norm": (WIDTH,)}
    for i in range(LAYERS):
        own = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
        own |= {f"self_attn.{name}_proj": (WIDTH // (1 + (name in "kv")), WIDTH) for name in "qkvo"}
        own |= {f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")}
        own["mlp.down_proj"] = (WIDTH, HIDDEN)
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in own.items()}
    rng = np.random.default_rng(0)
    weights = {f"{name}.weight": rng.normal(size=shape) / 3 for name, shape in shapes.items()}
    stored = {name: value.astype(ml_dtypes.bfloat16) for name, value in weights.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = {"model_type": "llama", "vocab_size": WORDS, "tie_word_embeddings": True}
    config |= {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"rope_theta": 100, "rms_norm_eps": 1e-5, "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
