"""What the short examples share: two real data sets that need no download."""

import re
from collections import Counter
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

END, RARE = 0, 1  # the ids of a sentence's end, and of any word outside the vocabulary


def read_sentences(words: int) -> tuple[list[np.ndarray], list[str]]:
    """The prose of Python's own documentation as word ids, and a vocabulary of so many words.

    The sentences are shuffled, and none comes twice, so any of them can be held out.
    """
    paragraphs = "\n\n".join(topics.values()).lower().split("\n\n")
    prose = " ".join(p for p in paragraphs if p.endswith(".") and not re.search(">>>|::=", p))
    found = (tuple(re.findall(r"[a-z_]+", sentence)) for sentence in re.split(r"\.\s", prose))
    sentences = [sentence for sentence in dict.fromkeys(found) if len(sentence) > 2]
    np.random.default_rng(0).shuffle(sentences)
    counts = Counter(word for sentence in sentences for word in sentence)
    vocabulary = [".", "?", *(word for word, _ in counts.most_common(words - 2))]
    ids = {word: i for i, word in enumerate(vocabulary)}
    return [np.array([ids.get(word, RARE) for word in s]) for s in sentences], vocabulary


class Digits(NamedTuple):
    images: np.ndarray  # a row of 8 x 8 pixels each
    labels: np.ndarray

    def batches(self, rows: int, count: int, rng: np.random.Generator) -> Iterator["Digits"]:
        for chosen in rng.integers(len(self.labels), size=(count, rows)):
            yield Digits(self.images[chosen], self.labels[chosen])


def read_digits() -> tuple[Digits, Digits]:
    """1,797 handwritten digits: four fifths to train on, and a fifth held out.

    They are scikit-learn's copy of E. Alpaydin and C. Kaynak, "Optical Recognition of Handwritten
    Digits" (1998), UCI Machine Learning Repository, CC BY 4.0.
    """
    from sklearn.datasets import load_digits  # late, since it takes seconds

    pixels, labels = load_digits(return_X_y=True)
    images = ((pixels - pixels.mean(axis=0)) / 8).astype(np.float32)
    held = np.arange(len(labels)) % 5 == 0
    return Digits(images[~held], labels[~held]), Digits(images[held], labels[held])


def matrix(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Random weights that keep the scale of what they multiply."""
    return rng.standard_normal((rows, columns), np.float32) / rows**0.5
