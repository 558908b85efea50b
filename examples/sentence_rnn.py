"""Predict the next word with a recurrent network, on whole sentences and with no padding.

A batch is a LoDTensor: the words of all its sentences end to end, and where each sentence starts.
It is split into micro-batches between sentences, and new lengths do not trace the function again.
"""

import math

import numpy as np
from common import END, matrix, read_sentences

import oarlock as ol

Params = dict[str, np.ndarray]

WORDS, WIDTH = 1000, 64
BATCH, HELD_OUT = 32, 200  # sentences


def initial_params(rng: np.random.Generator) -> Params:
    return {
        "embedding": matrix(rng, WORDS, WIDTH),
        "recurrent": matrix(rng, WIDTH, WIDTH) / 2,
        "readout": matrix(rng, WIDTH, WORDS),
        "bias": np.zeros(WORDS, np.float32),
    }


def predict(params: Params, words: ol.LoDTensor) -> ol.LoDTensor:
    """After each word, a score for every word that might come next."""

    def cell(state: np.ndarray, word: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Both have a row for each sentence that has not ended yet.
        state = np.tanh(word + state @ params["recurrent"])
        return state, state

    with ol.stage(0):
        start = ol.zeros((words.lengths.shape[0], WIDTH), np.float32)
        _, states = ol.dynamic_rnn(cell, ol.embedding(params["embedding"], words), start)
    with ol.stage(1):
        return states @ params["readout"] + params["bias"]


def loss(params: Params, words: ol.LoDTensor, following: ol.LoDTensor) -> np.floating:
    return ol.nn.cross_entropy(predict(params, words).data, following.data)


def batch_of(sentences: list[np.ndarray]) -> tuple[ol.LoDTensor, ol.LoDTensor]:
    """The sentences, and the same sentences one word later."""
    return (
        ol.LoDTensor.from_sequences(np.append(END, sentence) for sentence in sentences),
        ol.LoDTensor.from_sequences(np.append(sentence, END) for sentence in sentences),
    )


def main(epochs: int = 5) -> None:
    sentences, _ = read_sentences(WORDS)
    train, (words, following) = sentences[HELD_OUT:], batch_of(sentences[:HELD_OUT])
    lengths = [len(sentence) for sentence in train]
    print(f"{len(train):,} sentences of {min(lengths)} to {max(lengths)} words")

    counts = 1 + np.bincount(batch_of(train)[1].data, minlength=WORDS)
    guessing = -np.log(counts / counts.sum())[following.data].mean()
    print(f"by word counts alone: held-out perplexity {math.exp(guessing):.0f}")

    params = initial_params(np.random.default_rng(0))
    with ol.connect() as cluster:
        trainer = ol.Trainer(cluster, loss, params, ol.optim.Adam(0.005), microbatches=2)
        for epoch in range(1, epochs + 1):
            for first in range(0, len(train), BATCH):
                trainer.step(*batch_of(train[first : first + BATCH]))
            # The same function, called plainly.
            held_out = float(loss(trainer.params(), words, following))
            print(f"after epoch {epoch}: held-out perplexity {math.exp(held_out):.0f}")


if __name__ == "__main__":
    main()
