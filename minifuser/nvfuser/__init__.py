"""nvFuser's Python interface, over minifuser's ops. See docs/nvfuser.md."""

from minifuser.nvfuser import missing, pytorch_utils
from minifuser.nvfuser.caches import FusionExecutorCache, LRUCache, LruFusionCache
from minifuser.nvfuser.datatypes import DataType
from minifuser.nvfuser.definition import FusionDefinition
from minifuser.nvfuser.layouts import compute_contiguity, compute_tensor_descriptor
from minifuser.nvfuser.missing import Unsupported
from minifuser.nvfuser.nvfuser_direct_version import version
from minifuser.nvfuser.record import TensorView, Val

__all__ = [
    "DataType",
    "FusionDefinition",
    "FusionExecutorCache",
    "LRUCache",
    "LruFusionCache",
    "TensorView",
    "Unsupported",
    "Val",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "pytorch_utils",
    "version",
]

_MISSING_NAMES = missing.stand_ins(
    {
        missing.SCHEDULES: """CacheOp CircularBufferOptions ClusterDims CompileParams GemmTile HeuristicParams
            KernelExecutor LaunchParams LoadStoreOpType MatMulTileOptions MatmulBufferingLoopLevel
            MatmulCircularBufferingStrategy MatmulParams MatmulTileRasterizationOrder MatmulTilingStrategy
            MemoryType MmaMacro MmaMacroArch MmaMacroEncode ParallelType PointwiseParams ReductionParams
            SchedulerType SupportedVectorization schedule""",
        missing.MULTI_DEVICE: "CommunicatorBackend execute_with_dtensors multidevice",
        missing.FUSION_IR: """BroadcastOp Expr Fusion FusionGuard IdMappingMode IterDomain Merge ReshapeOp
            Split SqueezeOp Statement TensorDomain define_scalar define_tensor get_val_tolerances idm ops
            translate_fusion validate_with_auto_inferred_outputs""",
        missing.PROFILER: "FusionProfile KernelProfile PythonProfiler get_fusion_profile reset_profiler",
        missing.FP4: "nvf_cutlass",
    }
)


def __getattr__(name: str) -> missing.Missing:
    return missing.look_up(_MISSING_NAMES, name, __name__)
