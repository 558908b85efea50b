"""A graph built from handles, with no tracing: two devices count words, and one gathers the counts.

Each count is a SelectedRows, which holds only those rows of a table that are not zero.
"""

import numpy as np
from common import read_sentences

import oarlock as ol

WORDS = 3000


class CountOpHandle(ol.OpHandle):
    """How often each id occurs, in a table with `height` rows."""

    def __init__(self, height: int) -> None:
        self.height = height

    def run(self, ids: np.ndarray) -> ol.SelectedRows:
        rows, counts = np.unique(ids, return_counts=True)
        return ol.SelectedRows(rows, counts, self.height)


def build() -> ol.Graph:
    graph = ol.Graph()
    left = graph.add(CountOpHandle(WORDS), [graph.input("left")], "left_counts", stage=0)
    right = graph.add(CountOpHandle(WORDS), [graph.input("right")], "right_counts", stage=1)
    # `right` is on another device. The edge is enough: the graph gets its own send and wait.
    graph.add(ol.GatherOpHandle(), [left, right], "counts", stage=0)
    return graph


def main() -> None:
    sentences, vocabulary = read_sentences(WORDS)
    left, right = np.array_split(np.concatenate(sentences), 2)
    graph = build()
    print(graph, end="\n\n")
    with ol.connect() as cluster:
        counts = cluster.run(graph, {"left": left, "right": right}, "counts")
    # Gathering only concatenates, so a word of both halves is there twice until rows are merged.
    print(f"{len(counts.rows):,} rows gathered, {len(counts.merged().rows):,} once merged")
    totals = counts.to_dense()
    for word in np.argsort(-totals, stable=True)[:8]:
        print(f"{totals[word]:6} {vocabulary[word]}")


if __name__ == "__main__":
    main()
