"""Learn word vectors from Python's documentation, with a replica of the model on each device.

    python examples/word_embeddings.py
    oarlock run --sim 4 examples/word_embeddings.py

The model is skip-gram with negative sampling: it tells a word's neighbour from random words. The
gradient of `ol.embedding` holds only the rows that were looked up, so only those pass between the
replicas, and with `lazy=True` only those are updated.
"""

from collections.abc import Iterator

import numpy as np
from common import matrix, read_sentences

import oarlock as ol

Params = dict[str, np.ndarray]

WORDS, WIDTH = 2000, 32
BATCH, WINDOW, DECOYS = 512, 3, 5
SIGNS = np.array([1] + [-1] * DECOYS, np.float32)  # the true neighbour comes first
QUERIES = ["list", "true", "left", "integer", "raised", "lowercase"]


def loss(params: Params, words: np.ndarray, candidates: np.ndarray) -> np.floating:
    vectors = ol.embedding(params["words"], words)
    contexts = ol.embedding(params["contexts"], candidates)
    scores = (contexts @ vectors[:, :, None])[:, :, 0]
    return np.mean(np.logaddexp(0, -SIGNS * scores))


def batches(text: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Words, and for each a neighbour followed by the decoys."""
    # Words such as "the" say little of their neighbours, so most of them are left out.
    shares = np.bincount(text)[text] / len(text)
    while True:
        kept = text[rng.random(len(text)) < np.sqrt(1e-3 / shares)]
        for places in rng.integers(WINDOW, len(kept) - WINDOW, (len(kept) // BATCH, BATCH)):
            nearby = places + rng.integers(1, WINDOW + 1, BATCH) * rng.choice([-1, 1], BATCH)
            yield kept[places], np.column_stack([kept[nearby], rng.choice(kept, (BATCH, DECOYS))])


def nearest(vectors: np.ndarray, word: int, count: int = 5) -> np.ndarray:
    directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.argsort(-directions @ directions[word])[1 : count + 1]


def main(steps: int = 1000) -> None:
    sentences, vocabulary = read_sentences(WORDS)
    rng = np.random.default_rng(0)
    stream = batches(np.concatenate(sentences), rng)
    params = {"words": matrix(rng, WORDS, WIDTH), "contexts": matrix(rng, WORDS, WIDTH)}
    optimizer = ol.optim.Adam(lambda step: 0.03 * (1 - step / steps), lazy=True)
    with ol.connect() as cluster:
        trainer = ol.Trainer(cluster, loss, params, optimizer, replicas=len(cluster.devices))
        _, gradients = trainer.gradients(*next(stream))
        print(f"A gradient holds {len(gradients['words'].merged().rows)} of {WORDS:,} rows")
        losses = [trainer.step(*next(stream)) for _ in range(steps)]
        vectors = trainer.params()["words"]

    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}. The nearest words:")
    for query in QUERIES:
        print(f"{query:>10}:", *(vocabulary[i] for i in nearest(vectors, vocabulary.index(query))))


if __name__ == "__main__":
    main()
