"""Having each device write its own files into one folder, which all must see."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from oarlock.checkpoints import manifest
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.shards import Json
from oarlock.devices.base.errors import CheckpointError, OpError
from oarlock.devices.base.place import DRIVER, Place
from oarlock.devices.base.plan import MAIN, Apply, Load, Purpose, Variables
from oarlock.devices.driver.call import Replies
from oarlock.program.launches import Launch
from oarlock.program.program import Program
from oarlock.program.results import fetched
from oarlock.program.state_placement import Holding

_WRITTEN = "@written"


class Task(NamedTuple):
    write: Callable[[Folder, str, Variables], Json]  # its files' names begin with the string
    reads: Sequence[str]
    borrows: Mapping[Place, Sequence[str]] = {}  # which it finds as `name@device`


def holdings_of(program: Program, parameter: str) -> list[Holding]:
    is_placed = parameter not in program.state.unplaced
    return program.state.holdings(parameter) if is_placed else [Holding(parameter, None, [DRIVER])]


@contextmanager
def marked(folder: Folder) -> Iterator[str]:
    """A new token, whose files go if the block fails."""
    token, is_marked = manifest.new_token(), False
    try:
        folder.write(f"{token}-mark", b"")
        is_marked = True
        yield token
    except BaseException as error:
        try:
            if is_marked and isinstance(error, CheckpointError):
                manifest.check_mark(folder, token)  # which would be the real cause
        finally:
            with suppress(CheckpointError):
                manifest.sweep(folder, token=token)
        raise


def write_all(
    folder: Folder, token: str, program: Program, tasks: Mapping[Place, Task], why: Purpose
) -> list[Json]:
    plans = program.plan({}, len(program.placement.replicas))
    plans.purpose, refs = why, []
    lent = {(source, at): x for at, task in tasks.items() for source, x in task.borrows.items()}
    plans.exchange("parts", lent, keep=True)
    for place in sorted(tasks.keys() - {DRIVER}):
        write = partial(_write_on_device, folder, token, place, tasks[place])
        load = Load(1, over=tasks[place].reads)
        plans.by_place[place].steps.append(Apply(f"save to {folder.url}", write, load))
        plans.by_place[place].temporaries.append(_WRITTEN)
        refs.append(plans.fetch(place, MAIN, _WRITTEN))

    def conclude(replies: Replies) -> tuple[list[Json], None]:
        return [fetched(replies, ref) for ref in refs], None

    try:
        parts: list[Json] = program.run(Launch(program, plans, {}), conclude)
    except OpError as error:
        if isinstance(cause := error.__cause__, CheckpointError):
            raise CheckpointError(cause.path, f"{cause.args[1]} (on {error.device})") from None
        raise CheckpointError(folder.url, f"cannot be saved: {error}") from error
    if DRIVER in tasks:
        parts.append(tasks[DRIVER].write(folder, f"{token}-driver", program.state.unplaced))
    return parts


def _write_on_device(folder: Folder, token: str, place: Place, task: Task, main: Variables) -> None:
    if folder.size(f"{token}-mark") is None:
        raise CheckpointError(
            folder.url,
            "is not shared: a device does not see the folder that the driver sees. Use a file "
            "system that all nodes mount, or a URL such as s3://",
        )
    try:
        main[_WRITTEN] = task.write(folder, f"{token}-{place.rank}", main)
    finally:
        with suppress(CheckpointError):
            if folder.size(f"{token}-mark") is None:  # the save was given up, and swept too early
                manifest.sweep(folder, token=token)
