"""A seed's program and setting, and its check."""

import pickle
import pprint
import random
from collections import Counter
from contextlib import nullcontext

import numpy as np

import oarlock as ol
from oarlock.devices.base import tree
from oarlock.graph.kernels.cpu import launch
from tests.random_programs.checks import PipelineCheck, TrainerCheck
from tests.random_programs.programs import random_program
from tests.random_programs.settings import random_setting


class Case:
    """`counts` says how much was compared, and how much could not be."""

    def __init__(self, seed, actors=None, kills_actors=False, kernels=False):
        chooser = random.Random(seed)
        self.seed, self.counts, self._actors = seed, Counter(), actors
        self.program = random_program(chooser, f"random program {seed}")
        self.setting = random_setting(chooser, self.program, actors is not None)
        if actors and not kills_actors:
            self.setting.kill = None
        if kernels:
            self.setting.simulator["gpu"] = self.setting.simulator["devices"]
        self._flags = " --actors" * bool(actors) + " --kernels" * kernels
        self._flags += " --fused" * (launch.LEAST_WORK == 0)

    def __str__(self):
        setting = pprint.pformat(vars(self.setting), width=100, sort_dicts=False)
        command = f"python -m tests.random_programs {self.seed}{self._flags}"
        lines = [f"Seed {self.seed}: {command}", *setting.splitlines()]
        imports = "from tests.random_programs.prelude import *\n\n"
        return "".join(f"# {line}\n" for line in lines) + imports + self.program.source

    def check(self):
        """Any error is a fault, a TraceError too: all but reckless programs must work."""
        try:
            bits = self._run(self.setting.simulator)
            if self.setting.repeats and not self.setting.kill:
                again = self._run(self.setting.simulator | {"seed": 1000})
                assert bits == again, "another timing gives other bits"
                self.counts["repeats"] += 1
        except Exception as error:
            error.add_note(str(self))
            raise
        return self.counts

    def _run(self, simulator):
        with nullcontext(self._actors) if self._actors else ol.Simulator(**simulator) as cluster:
            run = (TrainerCheck if self.program.reduction else PipelineCheck)(self, cluster)
            with run.runner:
                try:
                    run.check()
                except (ol.TraceError, AssertionError) as error:
                    if not self.program.is_reckless:
                        raise
                    if isinstance(error, ol.TraceError):
                        self.counts["reckless programs refused"] += 1
                    elif "unchecked:" in run.runner.explain():
                        self.counts["reckless programs said to be unchecked"] += 1
                    else:
                        raise
        return [pickle.dumps(np.asarray(x).tolist()) for x in tree.flatten(run.seen)[0]]
