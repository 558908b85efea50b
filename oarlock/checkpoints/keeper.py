"""A Trainer's side of its checkpoints: what goes into one, and what it can take from one."""

from dataclasses import asdict

from oarlock.calls.traces import Traces
from oarlock.checkpoints import loading, saving
from oarlock.checkpoints.folder import Folder
from oarlock.checkpoints.history import History
from oarlock.checkpoints.instances import Instances
from oarlock.checkpoints.settings import Settings
from oarlock.checkpoints.shards import Json
from oarlock.devices.base.errors import OarlockError
from oarlock.optim import Optimizer
from oarlock.stepping.buckets import Buckets


class Keeper:
    def __init__(
        self, traces: Traces, buckets: Buckets, optimizer: Optimizer, clip_norm: float | None
    ) -> None:
        self._program, self._parameters, self._buckets = traces.program, traces.parameters, buckets
        self._options, self._clip_norm = traces.options, clip_norm
        self._instances = Instances()
        self._program.on_lowered = self._instances.meet
        self.microbatches, self.settings = traces.microbatches, Settings(optimizer)
        self.history = History.starting_with(self._program.state.unplaced.values())
        self.is_fresh = True  # the trainer has been neither loaded nor updated

    def options(self) -> Json:
        """Those that decide the results, and so tell one run from another."""
        groups = sorted(self._buckets.groups.items())
        return self.settings.stored() | {
            "list of parameters without decay": [name for name, x in groups if not x.decays],
            "lr_scale": {name: x.lr_scale for name, x in groups if x.lr_scale != 1},
            "optimizer": type(self.settings.optimizer).__name__,
            "clip_norm": self._clip_norm,
            "reduction": self._options.reduction,
            "frozen": sorted(self._options.frozen),
        }

    def note_step(self, rate: float, norm: float) -> None:
        self.is_fresh = False
        self.history.note_step(rate, norm)
        self.settings.note_step()

    def save(self, folder: Folder, facts: Json) -> None:
        rule = self.settings.optimizer
        optimizer: Json = {"name": type(rule).__name__, "state": [*rule.state_names]}
        optimizer["changes"] = self.settings.changes()
        facts = facts | {"optimizer": optimizer, "history": asdict(self.history)}
        saving.save(folder, self._program, self._buckets.of, self._instances, facts)

    def check_savable(self, folder: Folder) -> None:
        with self._program.lock:
            saving.rehearse(folder, self._program, self._buckets.of, self._instances)

    def read(self, folder: Folder) -> loading.Loaded:
        """It changes nothing."""
        self._program.check()
        return loading.load(folder, self._parameters, self.settings)

    def check(self, loaded: loading.Loaded) -> None:
        """For faults of the program, which no older checkpoint would mend."""
        self.settings.check(loaded.settings)
        self._instances.check(loaded.instances)

    def restore(self, loaded: loading.Loaded) -> None:
        self._program.reset(loaded.parameters, loaded.state, loaded.carried)
        self._instances.restore(self._program, loaded.instances)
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
