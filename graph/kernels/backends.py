"""Which kind of kernel a device runs, and the switch that turns kernels off."""

import os
from typing import Any

from oarlock.devices.base.errors import BadValueError
from oarlock.devices.base.place import Place
from oarlock.graph.kernels.cpu.launch import CpuKernel
from oarlock.graph.kernels.cuda.launch import CudaKernel
from oarlock.graph.kernels.kernel import Kernel

SWITCH = "OARLOCK_KERNELS"

KernelClass = type[Kernel[Any]]


def kernels_are_wanted() -> bool:
    """Asked in the driver."""
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise BadValueError(f"{SWITCH} must be 0 or 1, not {setting!r}")
    return setting == "1"


def kernels_of(place: Place) -> KernelClass | None:
    if not kernels_are_wanted():
        return None
    return CudaKernel if place.is_gpu else CpuKernel
