"""Which releases of Ray will do, and what to say of one that will not."""

import re

from oarlock.devices.base.errors import OarlockError

OLDEST = "2.52"  # the first with tokens


def _number(release: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", release)[:2]]


def check_release(release: str, whose: str) -> None:
    if _number(release) < _number(OLDEST):
        raise OarlockError(f"{whose} has Ray {release}, and Oarlock needs {OLDEST} or later")


def explain_mismatch(error: Exception, address: str) -> None:
    """Raises if `error` is Ray's refusal of a driver that differs from its cluster."""
    found = re.findall(r"Ray: (\S+)\s+Python: (\S+)", str(error))
    if len(found) != 2:
        return
    (ray, python), (own_ray, own_python) = found
    check_release(ray, f"the cluster at {address}")
    steps = [f"use Python {python}"] * (python != own_python)
    steps += [f"run `pip install ray=={ray}`"] * (ray != own_ray)
    raise OarlockError(
        f"version mismatch: the cluster at {address} has Ray {ray} on Python {python}, and this "
        f"process has Ray {own_ray} on Python {own_python}. Ray needs the same on both, so "
        f"{' and '.join(steps)}. A job of `oarlock submit` gets the cluster's own, unless --pip or "
        "--python names others"
    ) from error
