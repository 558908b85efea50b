"""NVIDIA's compilers take the kernels. That needs no GPU."""

import ctypes
import shutil
import subprocess
from contextlib import suppress

import pytest

from oarlock.graph.kernels.cuda.source import OPTIONS
from tests.kernels import cases

# What CuPy adds for a RawKernel, and the oldest card that CUDA 13 knows.
FLAGS = [*OPTIONS, "-ftz=true", "-arch=sm_75"]


@pytest.fixture(scope="module")
def unit():
    return cases.translation_unit()


def test_nvcc(unit, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (tmp_path / "kernels.cu").write_text(unit)
    command = ["nvcc", "-cubin", *FLAGS, "kernels.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    last = unit.count("__global__") - 1
    assert last > len(cases.DTYPES)
    assert f"generated{last}".encode() in (tmp_path / "kernels.cubin").read_bytes()


@pytest.fixture
def nvrtc():
    for version in (13, 12):
        with suppress(OSError):
            return ctypes.CDLL(f"libnvrtc.so.{version}")
    pytest.skip("needs NVRTC on the library path")


def test_nvrtc(nvrtc, unit):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), unit.encode(), None, 0, None, None)
    flags = [flag.encode() for flag in (*FLAGS, "--device-as-default-execution-space")]
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert not failed, log.value.decode()
