"""Listen for beeps in an endless stream of sound, which comes a chunk at a time.

    python examples/signal_stream.py
    oarlock run --sim 3 examples/signal_stream.py

A SciPy filter takes out the mains hum. Its state stays on its device, so the chunks come out as if
the whole signal had been filtered at once. An FFT follows, and then a search for peaks, of which a
chunk may have any number. The sound is made up.
"""

import asyncio
import itertools
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import signal

import oarlock as ol

RATE, FRAME, CHUNK = 8000, 250, 1000  # samples in a second, in an FFT and in a chunk
HIGH_PASS = signal.butter(6, 300, "highpass", fs=RATE, output="sos")
WINDOW = np.hanning(FRAME) * 4 / FRAME  # scaled so that a tone's peak is its amplitude
THRESHOLD = 0.5


class Peaks(NamedTuple):
    frames: np.ndarray  # counted from the start of the chunk
    hertz: np.ndarray
    amplitudes: np.ndarray


@ol.op(out=lambda chunk: chunk, rowwise=True)
class Filter:
    def __init__(self, sections: np.ndarray) -> None:
        self.sections, self.state = sections, np.zeros((len(sections), 2))

    def __call__(self, chunk: np.ndarray) -> np.ndarray:
        filtered, self.state = signal.sosfilt(self.sections, chunk, zi=self.state)
        return filtered


def find_peaks(sound: np.ndarray) -> Peaks:
    with ol.stage(1):
        spectra = np.abs(np.fft.rfft(sound.reshape(-1, FRAME) * WINDOW))
    with ol.stage(2):
        inner, neighbours = spectra[:, 1:-1], np.maximum(spectra[:, :-2], spectra[:, 2:])
        frames, bins = np.nonzero((inner > neighbours) & (inner > THRESHOLD))
        return Peaks(frames, (bins + 1) * RATE / FRAME, inner[frames, bins])


def detect(chunk: np.ndarray) -> Peaks:
    with ol.stage(0):
        return find_peaks(Filter(HIGH_PASS)(chunk))


def microphone(pitch: float, pause: float = 0.0) -> Iterator[np.ndarray]:
    """Loud hum, some noise, and a beep for the first fifth of every second."""
    rng = np.random.default_rng(0)
    for start in itertools.count(0, CHUNK):
        time.sleep(pause)
        t = (start + np.arange(CHUNK)) / RATE
        beep = np.sin(2 * np.pi * pitch * t) * (t % 1 < 0.2)
        yield 5 * np.sin(2 * np.pi * 60 * t) + beep + rng.normal(0, 0.3, CHUNK)


def listen(pipe: ol.Pipeline, chunks: Iterable[np.ndarray]) -> list[Peaks]:
    """A session has a filter of its own, so that many streams can share the pipeline."""
    with pipe.session() as session:
        futures = [session.submit(chunk) for chunk in chunks]
        return [future.result() for future in futures]


async def listen_async(pipe: ol.Pipeline, chunks: Iterable[np.ndarray]) -> list[Peaks]:
    with pipe.session() as session:
        return [await session.submit(chunk) for chunk in chunks]


def pitches(heard: Iterable[Peaks]) -> list[float]:
    return np.unique(np.concatenate([peaks.hertz for peaks in heard])).tolist()


def main(chunks: int = 24, pause: float = CHUNK / RATE) -> None:
    def recordings() -> list[Iterator[np.ndarray]]:
        return [itertools.islice(microphone(pitch), chunks) for pitch in (640, 1280, 2560)]

    async def listen_to_all(pipe: ol.Pipeline) -> list[list[Peaks]]:
        return await asyncio.gather(*(listen_async(pipe, sound) for sound in recordings()))

    with ol.connect() as cluster:
        pipe = ol.Pipeline(cluster, detect)
        # Each result comes as soon as it is ready, while the microphone waits for more sound.
        for i, peaks in enumerate(itertools.islice(pipe.map(microphone(960, pause)), chunks)):
            for frame, hertz, amplitude in zip(*peaks, strict=True):
                seconds = (i * CHUNK + frame * FRAME) / RATE
                print(f"{seconds:6.3f} s: {hertz:.0f} Hz, amplitude {amplitude:.2f}")

        with ThreadPoolExecutor() as threads:
            print("Threads heard", *map(pitches, threads.map(partial(listen, pipe), recordings())))
        print("Coroutines heard", *map(pitches, asyncio.run(listen_to_all(pipe))))


if __name__ == "__main__":
    main()
