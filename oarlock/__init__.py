"""Oarlock runs a NumPy function as a pipeline over devices: Ray actors, or simulated ones."""

from oarlock import optim
from oarlock.batches import Microbatches, static, whole
from oarlock.cluster import Cluster, Simulator, connect
from oarlock.devices.errors import DeviceLostError, OarlockError, OpError, ScheduleError, TraceError
from oarlock.devices.scope import Scope
from oarlock.devices.values import SelectedRows
from oarlock.graph.graph import Graph
from oarlock.graph.mean import Mean
from oarlock.graph.recorder import per_microbatch, row_offset, stage
from oarlock.graph.schedule import Action, Schedule, schedule
from oarlock.handles.bind import bind
from oarlock.handles.copy_cross_scope import (
    CarryOpHandle,
    CopyCrossScopeOpHandle,
    carry,
    copy_cross_scope,
)
from oarlock.handles.creation import arange, zeros
from oarlock.handles.elementwise import stop_gradient
from oarlock.handles.gather import GatherOpHandle, gather
from oarlock.handles.op_handle import OpHandle
from oarlock.handles.opaque import op
from oarlock.handles.spec import Spec
from oarlock.handles.var_handle import DummyVarHandle, VarHandle
from oarlock.pipeline import Pipeline
from oarlock.trainer import Trainer

__all__ = [
    "Action",
    "CarryOpHandle",
    "Cluster",
    "CopyCrossScopeOpHandle",
    "DeviceLostError",
    "DummyVarHandle",
    "GatherOpHandle",
    "Graph",
    "Mean",
    "Microbatches",
    "OarlockError",
    "OpError",
    "OpHandle",
    "Pipeline",
    "Schedule",
    "ScheduleError",
    "Scope",
    "SelectedRows",
    "Simulator",
    "Spec",
    "TraceError",
    "Trainer",
    "VarHandle",
    "arange",
    "bind",
    "carry",
    "connect",
    "copy_cross_scope",
    "gather",
    "op",
    "optim",
    "per_microbatch",
    "row_offset",
    "schedule",
    "stage",
    "static",
    "stop_gradient",
    "whole",
    "zeros",
]
