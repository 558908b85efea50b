"""A Trainer's side of its checkpoints: what goes into one, and what it can take from one."""

from dataclasses import asdict

from oarlock.calls.traces import Traces
from oarlock.checkpoints import loading, saving
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.history import History
from oarlock.checkpoints.settings import Settings
from oarlock.checkpoints.shards import Json
from oarlock.devices.base.errors import CheckpointError, OarlockError
from oarlock.optim import Optimizer
from oarlock.stepping.buckets import Buckets


class Keeper:
    def __init__(self, traces: Traces, buckets: Buckets, optimizer: Optimizer) -> None:
        self._program, self._parameters, self._buckets = traces.program, traces.parameters, buckets
        self.settings = Settings(optimizer)
        self.history = History.starting_with(self._program.state.unplaced.values())
        self.is_fresh = True  # the trainer has been neither loaded nor updated

    def note_step(self, rate: float, norm: float) -> None:
        self.is_fresh = False
        self.history.note_step(rate, norm)
        self.settings.note_step()

    def save(self, folder: Folder, facts: Json) -> None:
        self.check_savable(folder)
        rule = self.settings.optimizer
        optimizer: Json = {"name": type(rule).__name__, "state": [*rule.state_names]}
        optimizer["changes"] = self.settings.changes()
        facts = facts | {"optimizer": optimizer, "history": asdict(self.history)}
        saving.save(folder, self._program, self._buckets.of, facts)

    def check_savable(self, folder: Folder) -> None:
        for state in self._program.state.instance_homes:
            raise CheckpointError(
                folder.url,
                f"cannot hold the state of the op {str(state).partition('@')[0]}, so a run that "
                "went on from it would differ. Keep that state in `ol.carry` or among the "
                "parameters, or say `pure=True` if calls do not change the instance",
            )

    def check_shared(self, folder: Folder) -> None:
        with self._program.lock:
            saving.check_shared(folder, self._program, self._buckets.of)

    def read(self, folder: Folder) -> loading.Loaded:
        """It changes nothing."""
        self._program.check()
        return loading.load(folder, self._parameters, self.settings)

    def restore(self, loaded: loading.Loaded) -> None:
        self._program.reset(loaded.parameters, loaded.state, loaded.carried)
        self.settings.assign(loaded.settings)
        self.history, self.is_fresh = loaded.history, False

    @property
    def is_whole(self) -> bool:
        """Whether the devices still have the weights."""
        program = self._program
        try:
            program.check_whole()
            if not program.dispatcher.lost:
                program.check_updates()
        except OarlockError:
            return False
        keepers = program.state.keepers(program.settled_carried())
        return not any(place.rank in program.dispatcher.lost for place in keepers)
