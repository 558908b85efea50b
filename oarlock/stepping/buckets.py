"""Which bucket each trained parameter lies in. It stays in the one that it first gets."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from oarlock.devices.base.place import Place
from oarlock.graph.codegen.lower import Lowered
from oarlock.handles.ir.spec import Spec
from oarlock.stepping.flat_buffers import Bucket, Group


class Buckets:
    def __init__(
        self,
        specs: Mapping[str, Spec | None],
        groups: Mapping[str, Group],
        replicas: int,
        shards: bool,
        bucket_bytes: float,
    ) -> None:
        self._specs = {name: spec for name, spec in specs.items() if spec is not None}
        self.groups = groups
        self._replicas = replicas
        self._shards = shards and replicas > 1
        self._bytes = bucket_bytes
        self._count = 0
        self.of: dict[str, Bucket] = {}

    def add(self, lowered: Lowered, homes: Mapping[str, Sequence[Place]]) -> None:
        """Find a bucket for each parameter to which this graph is the first to give a gradient."""
        alike: defaultdict[Hashable, list[str]] = defaultdict(list)
        for name in self._specs:
            if name in self.of:
                continue
            if name in lowered.sparse:
                # Sharded, every step would have to send the whole table to the other replicas.
                self._new([name], homes[name][0], shards=self._shards and name in lowered.dense)
            elif name in lowered.dense:
                # Gradients that are complete at the same time can be sent together.
                when = lowered.dense[name][-1] if self._replicas > 1 else None
                alike[homes[name][0], self._specs[name].dtype, self.groups[name], when].append(name)
        for names in alike.values():
            members: list[str] = []
            filled = 0
            for name in names:
                members.append(name)
                filled += math.prod(self._specs[name].shape) * self._specs[name].dtype.itemsize
                if filled >= self._bytes or name == names[-1]:
                    self._new(members, homes[name][0], self._shards)
                    members, filled = [], 0

    def _new(self, names: Sequence[str], owner: Place, shards: bool) -> None:
        specs = {name: self._specs[name] for name in names}
        group = self.groups[names[0]]
        bucket = Bucket(f"@bucket{self._count}", owner, specs, group, self._replicas, shards)
        self._count += 1
        self.of |= dict.fromkeys(names, bucket)
