"""GPT-2: greedy tokens from distilgpt2 for four prompts, on two cores; reading those counts."""

import time
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.race import Contender, Lap, among, per_second, race
from benchmarks.report import OARLOCK, Outcome, Target, outcome
from examples.gpt2_generate import PROMPTS, Tokens

Generate = Callable[[list[Tokens], int], list[Tokens]]

CORES, NEW_TOKENS = 2, 40
CONTENDERS = {
    "oarlock": Contender(OARLOCK, "benchmarks.gpt2.on_oarlock:start"),
    "transformers": Contender("transformers, one by one", "benchmarks.gpt2.on_torch:one_by_one"),
    "batched": Contender("transformers, in one batch", "benchmarks.gpt2.on_torch:batched"),
}
TARGET = Target(CONTENDERS["transformers"].label, [1])


def report(only: Collection[str], rounds: int) -> Outcome:
    chosen = among(CONTENDERS, only)
    laps = race(chosen, [NEW_TOKENS], rounds)
    *_, reference = laps
    for name in laps:
        for lap in laps[name][NEW_TOKENS]:
            same = lap.results == laps[reference][NEW_TOKENS][0].results
            assert same, f"the tokens of {name} are not those of {reference}"
    cases = [f"{len(PROMPTS)} requests"]
    return outcome("tokens a second", cases, per_second(chosen, laps), TARGET, rates=True)


def measure(generate: Generate, folder: Path, count: int) -> Lap:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    generate(prompts, 4)
    start = time.perf_counter()
    written = generate(prompts, count)
    return Lap((time.perf_counter() - start) / (len(prompts) * count), written)
