"""Oarlock runs a NumPy function as a pipeline over devices: Ray actors, or simulated ones."""

from oarlock import debug, nn, optim, random, testing
from oarlock.cluster import Cluster
from oarlock.devices.base.errors import (
    CheckpointError,
    DeadlockError,
    DeviceLostError,
    OarlockError,
    OpError,
    RaceError,
    ScheduleError,
    StuckError,
    TraceError,
)
from oarlock.devices.base.scope import Scope
from oarlock.devices.base.topology import Chip, Link, Topology
from oarlock.devices.base.values import SelectedRows
from oarlock.devices.simulator.report import Report
from oarlock.graph.constructs.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from oarlock.graph.constructs.dynamic_rnn import dynamic_rnn
from oarlock.graph.constructs.scan import scan, while_loop
from oarlock.graph.cutting.cutter import AutoCut
from oarlock.graph.graph import Graph
from oarlock.graph.schedules.actions import Action, Costs
from oarlock.graph.schedules.schedule import Schedule, schedule
from oarlock.graph.schedules.timeline import Timeline
from oarlock.graph.tracing.mean import Mean
from oarlock.graph.tracing.recorder import per_microbatch, row_offset, shard, stage, training
from oarlock.handles.comm.coalesce import coalesce_tensor
from oarlock.handles.comm.copy_cross_scope import (
    CarryOpHandle,
    CopyCrossScopeOpHandle,
    carry,
    copy_cross_scope,
)
from oarlock.handles.comm.gather import GatherOpHandle, gather
from oarlock.handles.control.cond import cond, switch
from oarlock.handles.external.opaque import op
from oarlock.handles.ir.bind import bind
from oarlock.handles.ir.op_handle import OpHandle
from oarlock.handles.ir.spec import Spec
from oarlock.handles.ir.var_handle import DummyVarHandle, VarHandle
from oarlock.handles.ops.creation import arange, zeros
from oarlock.handles.ops.elementwise import stop_gradient
from oarlock.handles.ops.embedding import embedding
from oarlock.handles.ragged.lod_tensor import LoDTensor
from oarlock.handles.ragged.sequence_pool import sequence_pool
from oarlock.handles.ragged.steps import array_to_lod_tensor, lod_rank_table, lod_tensor_to_array
from oarlock.launch import connect
from oarlock.layouts.ranking import Ranking
from oarlock.layouts.search import plan
from oarlock.lazy import Lazy
from oarlock.metrics import metric
from oarlock.pipeline import Pipeline, Session
from oarlock.profile import Profile
from oarlock.program.batches import Microbatches, static, whole
from oarlock.pytorch.importing import from_torch
from oarlock.random import dropout
from oarlock.simulator import Simulator
from oarlock.trainer import Trainer
from oarlock.weights.opening import open_safetensors

__all__ = [
    "Action",
    "AutoCut",
    "CarryOpHandle",
    "CheckpointError",
    "Chip",
    "Cluster",
    "CopyCrossScopeOpHandle",
    "Costs",
    "DeadlockError",
    "DeviceLostError",
    "DummyVarHandle",
    "GatherOpHandle",
    "Graph",
    "Lazy",
    "Link",
    "LoDTensor",
    "Mean",
    "Microbatches",
    "OarlockError",
    "OpError",
    "OpHandle",
    "Pipeline",
    "Profile",
    "RaceError",
    "Ranking",
    "Report",
    "Schedule",
    "ScheduleError",
    "Scope",
    "SelectedRows",
    "Session",
    "Simulator",
    "Spec",
    "StuckError",
    "Timeline",
    "Topology",
    "TraceError",
    "Trainer",
    "VarHandle",
    "all_gather",
    "all_reduce",
    "arange",
    "array_to_lod_tensor",
    "bind",
    "broadcast",
    "carry",
    "coalesce_tensor",
    "cond",
    "connect",
    "copy_cross_scope",
    "debug",
    "dropout",
    "dynamic_rnn",
    "embedding",
    "from_torch",
    "gather",
    "lod_rank_table",
    "lod_tensor_to_array",
    "metric",
    "nn",
    "op",
    "open_safetensors",
    "optim",
    "per_microbatch",
    "plan",
    "random",
    "reduce_scatter",
    "row_offset",
    "scan",
    "schedule",
    "sequence_pool",
    "shard",
    "stage",
    "static",
    "stop_gradient",
    "switch",
    "testing",
    "training",
    "while_loop",
    "whole",
    "zeros",
]
