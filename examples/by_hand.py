"""A graph built from handles, with no tracing: two devices count ids, and one gathers the counts.

Each count is a SelectedRows, which holds only those rows of a table that are not zero.
"""

import numpy as np

import oarlock as ol


class CountOpHandle(ol.OpHandle):
    """How often each id occurs, in a table with `height` rows."""

    def __init__(self, height: int) -> None:
        self.height = height

    def run(self, ids: np.ndarray) -> ol.SelectedRows:
        rows, counts = np.unique(ids, return_counts=True)
        return ol.SelectedRows(rows, counts, self.height)


def build() -> ol.Graph:
    graph = ol.Graph()
    left = graph.add(CountOpHandle(8), [graph.input("left")], "left_counts", stage=0)
    right = graph.add(CountOpHandle(8), [graph.input("right")], "right_counts", stage=1)
    # `right` is on another device. The edge is enough: the graph gets its own send and wait.
    graph.add(ol.GatherOpHandle(), [left, right], "counts", stage=0)
    return graph


def main() -> None:
    graph = build()
    print(graph, end="\n\n")
    with ol.connect() as cluster:
        feed = {"left": np.array([5, 1, 5, 2]), "right": np.array([7, 5, 0, 7, 7])}
        counts = cluster.run(graph, feed, "counts")
    # Gathering only concatenates, so row 5 is there twice until the table is made dense.
    print("rows: ", counts.rows.tolist())
    print("value:", counts.value.tolist())
    print("dense:", counts.to_dense().tolist())


if __name__ == "__main__":
    main()
