"""Pipeline: a function run forward over devices."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from oarlock.batches import PIECES
from oarlock.cluster import Cluster
from oarlock.devices import tree
from oarlock.devices.dispatcher import Call, Replies
from oarlock.devices.errors import BadValueError, TraceError, whole_number
from oarlock.devices.interrupts import Held
from oarlock.graph.batch_axis import BatchAnalysis
from oarlock.graph.cutting.cutter import AutoCut
from oarlock.graph.joins import Join, join_of
from oarlock.graph.plans import Plans, Ticket
from oarlock.graph.trace import Trace
from oarlock.handles.line import user_line
from oarlock.handles.sizes import Size
from oarlock.parameters import Parameters, difference
from oarlock.results import fetched, joined, owned
from oarlock.runner import Prepared, Runner
from oarlock.traces import OUTPUT, Choice, Compiled

_END = object()


class _Outputs(NamedTuple):
    trace: Compiled  # the first micro-batch's, for the result's structure
    values: list[tuple[Join, list[Ticket]]]  # for each output, its value from each micro-batch


class Pipeline(Runner[_Outputs]):
    """Runs `fn(params, *batch)`, or `fn(*batch)` without parameters, and gives the plain result.

    The parameters move to their devices once. `placement[i]` is stage `i`'s device. `cut` is for
    a function that marks no stages, and `seed` for its random draws. A call that takes more than
    `deadline` seconds raises StuckError.
    """

    def __init__(
        self,
        cluster: Cluster,
        fn: Callable[..., Any],
        params: Any = None,
        *,
        microbatches: int = 1,
        replicas: int = 1,
        placement: Sequence[int | str] | Mapping[int, int | str] | None = None,
        cut: AutoCut | None = None,
        seed: int = 0,
        deadline: float | None = None,
    ) -> None:
        super().__init__(
            cluster,
            fn,
            params,
            microbatches=microbatches,
            replicas=replicas,
            placement=placement,
            finish=_joins,
            cut=cut,
            seed=seed,
            deadline=deadline,
        )
        self._drawing_calls = itertools.count()

    def _step_number(self) -> int:
        return next(self._drawing_calls)

    def _rehearsal(self, params: Any, **options: Any) -> tuple["Pipeline", "Pipeline"]:
        pipe = Pipeline(self._cluster, self._function, params, **options)
        return pipe, pipe

    def __call__(self, *batch: Any) -> Any:
        return self._call(batch, None, _result)

    def submit(self, *batch: Any) -> Future[Any]:
        """Start a call. Its inputs may be overwritten as soon as this returns."""
        with Held():
            return self._attendant.future(self._start(batch, None, _result))

    def map(self, batches: Iterable[Any], *, in_flight: int | None = None) -> Iterator[Any]:
        """The results in order, with up to `in_flight` calls running. A tuple is unpacked."""
        default = 2 * len(self._dispatcher.places)
        window = whole_number("in_flight", default if in_flight is None else in_flight, 1)
        return self._stream(iter(batches), window)

    def restart(self, params: Any = None) -> None:
        """Replace lost devices and start afresh, with no carried values and new op instances.

        It takes the parameters again, since the driver keeps no copy.
        """
        given = Parameters(params, False, self._shapes_only)
        ours = self._parameters
        if problem := difference(given.specs, ours.specs) or _other_constant(given, ours):
            raise BadValueError(f"restart needs a tree like the pipeline's params, but {problem}")
        with self._program.lock:
            self._program.check()
            self._dispatcher.cancel_program(self._program.number)
            self._cluster._shell.revive()
            self._program.reset(given.take_arrays(), {}, {})
            self._drawing_calls = itertools.count()
        self._attendant.settle()

    def _stream(self, batches: Iterator[Any], window: int) -> Iterator[Any]:
        """If dropped, it lets its calls finish, so that what they carry depends on no race."""
        calls: deque[Call] = deque()
        failure = None
        while True:
            try:
                if (batch := next(batches, _END)) is _END:
                    break
                args = tuple(batch) if isinstance(batch, tuple) else (batch,)
                with Held():
                    calls.append(self._start(args, None, _result))
            except Exception as error:  # the results before a bad item are still good
                failure = error
                break
            while calls and (len(calls) >= window or calls[0].done):
                yield self._oldest_result(calls)
        while calls:
            yield self._oldest_result(calls)
        if failure is not None:
            raise failure

    def _oldest_result(self, calls: deque[Call]) -> Any:
        with Held():
            return self._dispatcher.result(calls.popleft())

    def _complete(self, plans: Plans, choices: dict[int, Choice], mode: Hashable) -> _Outputs:
        first, *others = traces = [choice.compiled for choice in choices.values()]
        if any((t.structure, t.leaves) != (first.structure, first.leaves) for t in others):
            raise TraceError(
                "the function returns trees of different structure for different micro-batches",
                str(user_line()),
            )
        # With pieces of the user's own, what seems fixed may follow from their differing shapes.
        may_differ = PIECES in first.form.leaves
        outputs = []
        for number, join in enumerate(first.joins):
            if any(trace.joins[number][:2] != join[:2] for trace in traces):
                join = Join("stack")
            needed = list(choices)[: 1 if join.how == "once" and not may_differ else None]
            outputs.append((join, [plans.fetch_output(m, number) for m in needed]))
        return _Outputs(first, outputs)


def _other_constant(given: Parameters, wanted: Parameters) -> str:
    """A leaf that is no array is part of the traces, which would go on with the old one."""

    def constants(parameters: Parameters) -> dict[str, Any]:
        leaves, structure = tree.flatten(parameters.tree_of(dict.fromkeys(parameters.specs)))
        return dict(zip(tree.paths(structure), leaves, strict=True))

    new, old = constants(given), constants(wanted)
    for path in old | new:
        if [new.get(path)] != [old.get(path)]:  # in lists, so that a NaN equals itself
            return f"its {path!r} is {new.get(path)!r}, and not {old.get(path)!r}"
    return ""


def _joins(trace: Trace, analysis: BatchAnalysis | None) -> list[Join]:
    return [join_of(analysis, var) if analysis else Join("once") for var in trace.graph.outputs]


def _result(prepared: Prepared[_Outputs], replies: Replies) -> tuple[Any, tuple[()]]:
    trace, values = prepared.tickets
    outputs = []
    for number, (join, tickets) in enumerate(values):
        if prepared.layout.cut:
            pieces = [fetched(replies, ticket) for ticket in tickets]
            outputs.append(joined(join, pieces, _mean_weights(prepared, number)))
        else:
            outputs.append(owned(fetched(replies, tickets[0])))
    if outputs and trace.structure is None:
        return outputs[0], ()
    remaining = iter(outputs)
    leaves = [next(remaining) if leaf is OUTPUT else leaf for leaf in trace.leaves]
    return tree.unflatten(trace.structure, leaves), ()


def _mean_weights(prepared: Prepared[_Outputs], output: int) -> list[int]:
    """What each micro-batch's mean is of: its elements where that is known, else its rows."""
    counts = [(c.compiled.joins[output].weight, c.sizes) for c in prepared.choices.values()]
    weights = [count.at(sizes) for count, sizes in counts if isinstance(count, Size)]
    return weights if len(weights) == len(counts) else list(prepared.layout.rows.values())
