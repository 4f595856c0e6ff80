"""Paddle's enums and plain records."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum


class DataType(IntEnum):
    FLOAT32 = 0
    INT64 = 1
    INT32 = 2
    UINT8 = 3
    INT8 = 4
    FLOAT16 = 5
    BOOL = 6
    FLOAT64 = 7
    BFLOAT16 = 8


class PlaceType(IntEnum):
    UNK = -1
    CPU = 0
    GPU = 1
    XPU = 2
    CUSTOM = 4


class PrecisionType(IntEnum):
    Float32 = 0
    Int8 = 1
    Half = 2
    Bfloat16 = 3


def get_num_bytes_of_data_type(dtype: DataType) -> int:
    """The size of one element. Paddle answers -1 for five of the types."""
    return {
        DataType.BOOL: 1,
        DataType.INT8: 1,
        DataType.UINT8: 1,
        DataType.FLOAT16: 2,
        DataType.BFLOAT16: 2,
        DataType.FLOAT32: 4,
        DataType.INT32: 4,
        DataType.FLOAT64: 8,
        DataType.INT64: 8,
    }[dtype]


@dataclass
class XpuConfig:
    """Settings for `Config.enable_xpu`, which selects the GPU."""

    device_id: int = 0
    conv_autotune_level: int = 0
    conv_autotune_file: str = ""
    conv_autotune_file_writeback: bool = False
    fc_autotune_level: int = 0
    fc_autotune_file: str = ""
    fc_autotune_file_writeback: bool = False

    # Refused unless left as it is.
    context: object = None

    stream: object = None
    # Fast memory is planned if either of the next two is set, within `l3_size` bytes.
    l3_ptr: object = None
    l3_autotune_size: int = 0
    l3_size: int = 0
    context_gm_size: int = -1

    # No effect.
    gemm_compute_precision: int = 1
    quant_post_dynamic_activation_method: int = 0
    quant_post_dynamic_op_types: list[str] = field(default_factory=list)
    quant_post_dynamic_weight_precision: int = 1
    quant_post_static_gelu_out_threshold: float = 10.0
    transformer_encoder_adaptive_seqlen: bool = True
    transformer_softmax_optimize_level: int = 0

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"XpuConfig has no setting '{name}'")
        super().__setattr__(name, value)
