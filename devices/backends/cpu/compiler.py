"""LLVM IR as machine code in this process. What has been compiled is kept on disk."""

import ctypes
import hashlib
import importlib
import itertools
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

CACHE_FOLDER = "OARLOCK_CACHE"
# Without these LLVM would call a library for each lane, and for float16 one that may be missing.
_NEEDED_ON_X86 = ("avx2", "fma", "f16c")
_DIGEST_BYTES = hashlib.sha256().digest_size
_libraries = itertools.count()


class Processor(NamedTuple):
    triple: str
    name: str = ""
    features: str = ""

    @property
    def lanes(self) -> int:
        """The float32s in a vector. Arm takes two registers for it, which hides their latency."""
        return 16 if "+avx512bw" in self.features.split(",") else 8


@cache
def _llvm() -> Any:
    """Imported late, so that a program with no kernel does not pay for it."""
    llvm = importlib.import_module("llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def host() -> Processor:
    """Raises if it cannot run kernels."""
    llvm = _llvm()
    llvm.check_jit_execution()
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    is_modern_x86 = triple.startswith("x86_64") and all(map(features.get, _NEEDED_ON_X86))
    if not (is_modern_x86 or triple.startswith(("aarch64", "arm64"))):
        raise RuntimeError("this processor is neither x86-64 with AVX2 nor 64-bit Arm")
    return Processor(triple, llvm.get_host_cpu_name(), features.flatten())


def object_code(source: str, processor: Processor) -> bytes:
    llvm = _llvm()
    machine = llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, processor.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def compiled(source: str, name: str, *parameters: Any) -> Callable[..., None]:
    """The function `name`, whose parameters have these ctypes. It runs without the GIL."""
    llvm, processor = _llvm(), host()
    key = hashlib.sha256(repr((source, processor, llvm.llvm_version_info)).encode()).hexdigest()
    if (code := _read(key)) is None:
        _write(key, code := object_code(source, processor))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    linker = _linker()
    library = builder.export_symbol(name).link(linker, f"kernel{next(_libraries)}")
    function = ctypes.CFUNCTYPE(None, *parameters)(library[name])
    vars(function).update(library=library, linker=linker)  # the code is unloaded when they die
    return function


@cache
def _linker() -> Any:
    """JITLink keeps code beside its constants. The other linker aborts if they lie 2 GiB apart."""
    return _llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _folder() -> Path:
    if chosen := os.environ.get(CACHE_FOLDER):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "oarlock")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _read(key: str) -> bytes | None:
    """None if it is missing or damaged, or if another user could have written it."""
    with suppress(OSError, RuntimeError), (_folder() / f"{key}.kernel").open("rb") as file:
        status = os.fstat(file.fileno())
        has_owners = hasattr(os, "geteuid")  # on Windows, a folder's list of rights guards it
        if not has_owners or (status.st_uid == os.geteuid() and not status.st_mode & 0o022):
            digest, code = file.read(_DIGEST_BYTES), file.read()
            return code if digest == _digest(key, code) else None
    return None


def _write(key: str, code: bytes) -> None:
    """By renaming, so that another process sees all of it or nothing."""
    with suppress(OSError, RuntimeError):  # the second if there is no home
        folder = _folder()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            file.write(_digest(key, code) + code)
            file.flush()
            os.replace(file.name, folder / f"{key}.kernel")
