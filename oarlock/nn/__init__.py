"""The layers that NumPy lacks, as plain functions with PyTorch's arithmetic and argument names."""

from oarlock.nn.activations import gelu, log_softmax, relu, silu, softmax
from oarlock.nn.attending import attention
from oarlock.nn.losses import cross_entropy
from oarlock.nn.norms import batch_norm, layer_norm, rms_norm
from oarlock.nn.windows import avg_pool2d, conv1d, conv2d, max_pool2d

__all__ = [
    "attention",
    "avg_pool2d",
    "batch_norm",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "gelu",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "relu",
    "rms_norm",
    "silu",
    "softmax",
]
