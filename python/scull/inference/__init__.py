"""`paddle.inference`, name for name."""

from scull._errors import Error
from scull.inference._config import Config
from scull.inference._flags import get_flags, set_flags
from scull.inference._predictor import Predictor, PredictorPool, Tensor, create_predictor
from scull.inference._types import (
    DataType,
    PlaceType,
    PrecisionType,
    XpuConfig,
    get_num_bytes_of_data_type,
)
from scull.inference._versions import (
    get_trt_compile_version,
    get_trt_runtime_version,
    get_version,
)

__all__ = [
    "Config",
    "DataType",
    "InternalUtils",
    "PlaceType",
    "PrecisionType",
    "Predictor",
    "PredictorPool",
    "Tensor",
    "XpuConfig",
    "_get_phi_kernel_name",
    "convert_to_mixed_precision",
    "create_predictor",
    "get_flags",
    "get_num_bytes_of_data_type",
    "get_trt_compile_version",
    "get_trt_runtime_version",
    "get_version",
    "set_flags",
]


def convert_to_mixed_precision(*arguments: object, **options: object) -> None:
    """Refused: no converted model is needed."""
    raise Error(
        "convert_to_mixed_precision is not supported: Scull narrows a model as it loads it, "
        "so pass the precision to enable_use_gpu",
        "unsupported",
    )


def _get_phi_kernel_name(operator: str) -> str:
    """Refused: the answer would describe Paddle's kernels."""
    raise Error("_get_phi_kernel_name is not supported: Scull has no Phi kernels", "unsupported")


class InternalUtils:
    """Hints for TensorRT, which have no effect."""

    @staticmethod
    def disable_tensorrt_half_ops(config: Config, operators: set[str]) -> None:
        """Has no effect."""

    @staticmethod
    def set_transformer_maskid(config: Config, name: str) -> None:
        """Has no effect."""

    @staticmethod
    def set_transformer_posid(config: Config, name: str) -> None:
        """Has no effect."""
