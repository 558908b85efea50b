"""A copy of Oarlock that runs on a node with nothing but Ray and NumPy."""

import importlib.util
import shutil
import sysconfig
from pathlib import Path

_PURE = ("cloudpickle", "fsspec", "threadpoolctl")
_COMPILED = ("safetensors",)

# The spares come last on the path, since a node's own packages must win: its s3fs, for one, works
# with a single release of fsspec. Compiled ones serve only the platform that they came from.
_FIND_SPARES = """\
import sys as _sys, sysconfig as _sysconfig
if _sys.version_info < (3, 11):
    raise ImportError(f"this node has Python {_sys.version.split()[0]}, and Oarlock needs 3.11")
_sys.path += [f"{__path__[0]}/.spares/{_kind}" for _kind in ("any", _sysconfig.get_platform())]
"""


def pack(folder: Path) -> Path:
    """Write the package into `folder`, with spares of its dependencies inside it."""
    package = _copy("oarlock", folder)
    for name in _PURE:
        _copy(name, package / ".spares/any")
    for name in _COMPILED:
        _copy(name, package / ".spares" / sysconfig.get_platform())
    start = package / "__init__.py"
    start.write_text(_FIND_SPARES + start.read_text("utf-8"), "utf-8")
    return package


def _copy(module: str, folder: Path) -> Path:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"Oarlock needs {module}, which is not installed", name=module)
    source = Path(spec.origin)
    folder.mkdir(parents=True, exist_ok=True)
    if spec.submodule_search_locations is None:
        return Path(shutil.copy(source, folder))
    # This follows the checkout's links. Ray would obey ignore files, so no hidden file goes along.
    unwanted = shutil.ignore_patterns(".*", "__pycache__")
    return shutil.copytree(source.parent, folder / module, ignore=unwanted)
