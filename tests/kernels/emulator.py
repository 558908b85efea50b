"""A RawKernel for simulated GPUs, which compiles the very source with g++ and runs it here."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np

from oarlock.devices.simulator import cupy

SHIM = Path(__file__).with_name("shim.h")
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-nodefaultlibs"]
SCALARS = {
    "bool": "?",
    "float": "f4",
    "double": "f8",
    **{
        f"{sign} {name}".strip(): f"{'u' if sign == 'unsigned' else 'i'}{size}"
        for sign in ("", "signed", "unsigned")
        for name, size in [("char", 1), ("short", 2), ("int", 4), ("long long", 8)]
    },
}


@cache
def why_not():
    if not shutil.which("g++"):
        return "needs g++"
    macros = subprocess.run(["g++", "-dM", "-E", "-xc++", "/dev/null"], capture_output=True).stdout
    is_gcc = b"__FLT16_MAX__" in macros and b"__clang__" not in macros
    return None if is_gcc else "needs GNU's g++ with _Float16"


@cache
def library(code, name):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", *FLAGS, "-include", SHIM, "-xc++", "-", "-o", f"{folder}/kernel.so"]
        text = f"{code}\nLAUNCHER({name})"
        done = subprocess.run(
            [*command, "-lm", "-lc", "-lgcc"], input=text, text=True, capture_output=True
        )
        assert not done.returncode, done.stderr
        found = ctypes.CDLL(f"{folder}/kernel.so")
    found.launch.restype = ctypes.c_bool
    return found


class RawKernel:
    """CuPy passes an array as its address and a scalar as its bytes. This also checks the types."""

    launches: ClassVar[list] = []  # their sources
    in_place: ClassVar[list] = []  # those of them that write over their inputs
    backwards = False  # the order of a block's threads, on which no result may depend

    def __init__(self, code, name, options=()):
        self.code, self.name = code, name
        self.signature, self.body = code.partition(f"void {name}(")[2].split(")", 1)

    def compile(self):
        library(self.code, self.name)

    def __call__(self, grid, block, args):
        assert type(grid) is type(block) is type(args) is tuple
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16 and 0 < block[0] * block[1] <= 1024
        assert 8 * len(args) <= 4096
        count = len(re.findall(r"\* out\d", self.signature))

        def launch(*values, out):
            if any(np.shares_memory(out[0], value) for value in values):
                self.in_place.append(self.code)
            else:
                for x in out:
                    x.reshape(-1).view(np.uint8)[...] = 0x5A  # so that a gap shows
            self._launch((*grid, *block), (*values, *out))

        cupy._launch(self.name, launch, args[:-count], {"out": args[-count:]})
        self.launches.append(self.code)

    def _launch(self, sizes, values):
        cells = []
        for parameter, x in zip(self.signature.split(","), values, strict=True):
            c_type = parameter.strip().removeprefix("const ").rpartition(" ")[0]
            dtype = np.dtype("u2") if x.dtype.name.endswith("float16") else x.dtype
            assert dtype == SCALARS[c_type.removesuffix("*")], parameter
            assert type(x) is np.ndarray if "*" in c_type else isinstance(x, np.generic)
            cells.append(np.array(x.ctypes.data, np.uintp) if "*" in c_type else np.array(x))
        addresses = np.array([cell.ctypes.data for cell in cells], np.uintp)
        flags = map(ctypes.c_bool, ("across_row" in self.body, self.backwards))
        launch = library(self.code, self.name).launch
        is_whole = launch(np.array(sizes, np.uintc).ctypes, addresses.ctypes, *flags)
        assert is_whole, "only some threads of a block reach a barrier"
