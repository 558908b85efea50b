"""A torch.distributed group in processes of its own, on loopback."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from benchmarks.race import Lap, Run

Job = Callable[[int, int], Lap | None]  # takes the rank and the size; one rank has the answer


@contextmanager
def group(job: Job, ranks: int) -> Iterator[Run]:
    """Each run has every rank do `job`, which takes its own times."""
    spawn = multiprocessing.get_context("spawn")
    pipes: list[Connection] = []
    processes = []

    def run(size: int) -> Lap:
        for pipe in pipes:
            pipe.send(size)
        (lap,) = filter(None, [pipe.recv() for pipe in pipes])
        return lap

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = spawn.Pipe()
                process = spawn.Process(target=_serve, args=(job, rank, ranks, folder, theirs))
                process.start()
                theirs.close()  # so that a rank's death ends `recv`
                pipes.append(ours)
                processes.append(process)
            for pipe in pipes:
                pipe.recv()
            yield run
        finally:
            for process in processes:
                process.kill()
                process.join()


def _serve(job: Job, rank: int, ranks: int, folder: str, pipe: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    pipe.send("ready")
    while True:
        pipe.send(job(rank, pipe.recv()))
