"""Drop-in norm modules and functions. See docs/modules.md."""

from minifuser.nn import functional
from minifuser.nn.conversion import convert
from minifuser.nn.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    FusedLayerNorm,
    FusedRMSNorm,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LayerNorm2d",
    "RMSNorm",
    "convert",
    "functional",
]
