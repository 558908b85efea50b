"""Code with probes does what it did. The standard library is the sample, on each Python."""

import argparse
import ast
import asyncio
import difflib
import inspect
import traceback
import types

import pytest

from oarlock.graph.tracing.lifting.probes import with_probes


class Probe:
    seen = 0

    def __init__(self, role, offset):
        self.role = role

    def __getitem__(self, value):
        Probe.seen += 1
        return value


def probed(code):
    constants = [probed(x) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    return with_probes(code, Probe, constants)


def probed_module(module):
    copy = types.ModuleType(module.__name__)
    exec(probed(compile(inspect.getsource(module), module.__file__, "exec")), vars(copy))
    return copy


def differences(module):
    lines = inspect.getsource(difflib).splitlines()[:150]
    return [*module.ndiff(lines, [x.replace("e", "a") for x in lines[::2]])][:400]


def parsing(module):
    parser = module.ArgumentParser("p", exit_on_error=False)
    parser.add_argument("--count", type=int, nargs="+")
    with pytest.raises(module.ArgumentError) as caught:
        parser.parse_args(["--count", "x"])
    frames = traceback.extract_tb(caught.tb)
    places = [(x.lineno, x.end_lineno, x.colno, x.end_colno) for x in frames]
    return parser.format_help(), vars(parser.parse_args(["--count", "1", "2"])), places


def dumping(module):
    return module.dump(module.parse(inspect.getsource(Probe)), indent=1)


def waiting(module):
    async def main():
        queue = module.Queue(1)
        return await asyncio.gather(queue.get(), queue.put(1), queue.put(2), queue.get())

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("module", "use"),
    [(difflib, differences), (argparse, parsing), (ast, dumping), (asyncio.queues, waiting)],
)
def test_a_module_with_probes_gives_the_same(module, use):
    copy, before = probed_module(module), Probe.seen
    assert use(copy) == use(module)
    assert Probe.seen > before
