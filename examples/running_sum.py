"""A running sum over a stream: state that passes between micro-batches, and between calls."""

import numpy as np

import oarlock as ol


def running_sum_of_squares(x: np.ndarray) -> np.ndarray:
    with ol.stage(0):
        squares = x * x
    with ol.stage(1):
        # What the micro-batch before this one handed on. The very first gets the 0.
        sums = ol.carry("total", np.int64(0)) + np.cumsum(squares)
        # With to_main_scope, a call's last micro-batch hands on to the next call's first.
        ol.copy_cross_scope("total", sums[-1], to_main_scope=True)
        return sums


def main() -> None:
    chunks = np.split(np.arange(1, 16), [6, 11])  # of 6, 5 and 4 numbers
    with ol.connect() as cluster:
        pipe = ol.Pipeline(cluster, running_sum_of_squares, microbatches=3)
        # The calls overlap across the stages, and yet the total goes through them in order.
        for chunk, sums in zip(chunks, pipe.map(chunks), strict=True):
            print(chunk.tolist(), "->", sums.tolist())


if __name__ == "__main__":
    main()
