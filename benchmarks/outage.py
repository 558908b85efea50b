"""Outage: a stateless service of two stages loses a device while eight clients keep it busy.

Each round kills one device's process, the two in turn. Every answer is compared with the plain
call's, and no request may fail.
"""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import oarlock as ol
from benchmarks.report import table, verdict

CLIENTS, LAYERS, WIDTH, ROWS = 8, 4, 1024, 16
CALM_REQUESTS = 500  # before and after each loss


def model(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    for layer, w in enumerate(weights):
        with ol.stage(2 * layer // LAYERS):
            x = np.tanh(x @ w)
    return x


def report(rounds: int) -> str:
    rng = np.random.default_rng(0)
    weights = list(rng.standard_normal((LAYERS, WIDTH, WIDTH), np.float32) / WIDTH**0.5)
    inputs = rng.standard_normal((CLIENTS, ROWS, WIDTH), np.float32)
    requests: list[tuple[float, bool]] = []  # the seconds of each, and whether it was right
    is_over = threading.Event()

    def client(x: np.ndarray) -> None:
        expected = model(weights, x)
        while not is_over.is_set():
            start = time.perf_counter()
            try:
                is_right = np.allclose(pipe(x), expected, atol=1e-4)
            except ol.OarlockError:
                is_right = False
            requests.append((time.perf_counter() - start, is_right))

    def let_it_run() -> None:
        enough = len(requests) + CALM_REQUESTS
        while len(requests) < enough and not any(running.done() for running in clients):
            time.sleep(0.05)

    with ol.Cluster(cpu=2, threads=1) as cluster, ThreadPoolExecutor(CLIENTS) as threads:
        pipe = ol.Pipeline(cluster, model, weights, restarts=rounds)
        pipe(inputs[0])
        clients = [threads.submit(client, x) for x in inputs]
        try:
            for number in range(rounds):
                let_it_run()
                os.kill(cluster.devices[number % 2].pid, signal.SIGKILL)
            let_it_run()
        finally:
            is_over.set()
        for ended in clients:
            ended.result()
    seconds, right = np.transpose(requests)
    failed = int(np.sum(right == 0))
    rows = [
        ["Devices lost", str(rounds)],
        ["Requests", f"{len(requests):,}"],
        ["Median wait, in ms", f"{np.median(seconds) * 1e3:.1f}"],
        ["Longest wait, in ms", f"{seconds.max() * 1e3:,.0f}"],
        ["Failed or wrong", str(failed)],
        ["Target: none", verdict(not failed)],
    ]
    return f"## Outage\n\n{table([f'{CLIENTS} clients', 'Oarlock'], rows)}"
