"""What a device holds for one program."""

from typing import Any

from oarlock.devices.base.journal import JOURNAL, close_journal, first_name
from oarlock.devices.base.plan import MAIN, WHOLE_BATCH, Plan, Variables
from oarlock.devices.base.scope import Scope
from oarlock.devices.worker.failure import Failure

_ABSENT = object()


class Damaged(Exception):
    """Takes an earlier failure to the call that finds it."""

    def __init__(self, failure: Failure) -> None:
        advice = "That left this program's state incomplete, so load it or build it anew"
        summary = f"an upload or update failed with {failure.summary}. {advice}"
        self.failure = failure._replace(summary=summary)


class _Inheriting(Variables):
    """Generated code reads a plain dict, and so does not climb to a scope's parent."""

    def __init__(self, parent: Variables) -> None:
        self._parent = parent

    def __missing__(self, name: str) -> Any:
        return self._parent.get(first_name(name), self._parent[name])


class ProgramScope:
    """One program's part of the device's local scope."""

    def __init__(self) -> None:
        self.scope = Scope()
        self.damage: Failure | None = None  # why the scope can no longer be trusted
        self.undecided: int | None = None  # the call whose commit was made ahead of its verdict
        self._replaced: Variables = {}  # by that commit
        self._microbatches = range(0)
        self._whole: Variables = {}
        self._variables = {MAIN: self.scope.variables, WHOLE_BATCH: self._whole}

    def inherit_from(self, parent: "ProgramScope") -> None:
        self.scope.variables = self._variables[MAIN] = _Inheriting(parent.scope.variables)

    def check(self) -> None:
        if self.damage is not None:
            raise Damaged(self.damage)

    def open(self, plan: Plan, feeds: list[Any]) -> dict[int, Variables]:
        """The variables of each scope, indexed as a plan does, with the feeds in them."""
        if self.damage is not None or self._microbatches != plan.microbatches:
            self.check()
            self.scope.kids.clear()
            self._microbatches = plan.microbatches
            self._variables = {m: self.scope.new_scope().variables for m in plan.microbatches}
            self._variables |= {MAIN: self.scope.variables, WHOLE_BATCH: self._whole}
        variables = self._variables
        for position, microbatch, name in plan.feeds:
            variables[microbatch][name] = feeds[position]
        return variables

    def commit_ahead(self, call: int, plan: Plan) -> None:
        """Remember the carried values that the commit will replace. The journal has the rest."""
        names = (name for step in plan.commit for name in step.load.keeps)
        self._replaced = {name: self.scope.variables.get(name, _ABSENT) for name in names}
        self.undecided = call

    def decide(self, commits: bool) -> None:
        close_journal(self.scope.variables, commits)
        for name, value in () if commits else self._replaced.items():
            self.scope.variables[name] = value
            if value is _ABSENT:
                del self.scope.variables[name]
        self.undecided, self._replaced = None, {}

    def clear(self) -> None:
        """At once: a scope and its kids refer to each other, and would wait for the collector."""
        self.scope.variables.clear()
        self._replaced.clear()

    def sweep(self, plan: Plan) -> None:
        """Drop what a call left behind, whether or not it succeeded."""
        for kid in self.scope.kids:
            kid.variables.clear()
        self._whole.clear()
        if JOURNAL in self.scope.variables and self.undecided is None:
            close_journal(self.scope.variables, commits=False)
        for name in plan.temporaries:
            self.scope.variables.pop(name, None)
