"""Element types, and the code under which each travels in a tensor map."""

from enum import Enum, IntEnum
from typing import Any

import ml_dtypes
import numpy as np


class MapDataType(IntEnum):
    """`CUtensorMapDataType` (cuda.h). `tensormap.replace` numbers 8 to 10 differently."""

    U8 = 0
    U16 = 1
    U32 = 2
    S32 = 3
    U64 = 4
    S64 = 5
    F16 = 6
    F32 = 7
    F64 = 8
    BF16 = 9
    F32_FTZ = 10
    TF32 = 11
    TF32_FTZ = 12

    @property
    def bytes(self) -> int:
        return (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)[self]

    @property
    def is_float(self) -> bool:
        return self >= MapDataType.F16


class Element(Enum):
    """The type of a tensor's elements. Its `dtype.name` is the same in NumPy and torch."""

    BOOL = np.bool_, MapDataType.U8
    U8 = np.uint8, MapDataType.U8
    I8 = np.int8, MapDataType.U8
    U16 = np.uint16, MapDataType.U16
    I16 = np.int16, MapDataType.U16
    U32 = np.uint32, MapDataType.U32
    I32 = np.int32, MapDataType.S32
    U64 = np.uint64, MapDataType.U64
    I64 = np.int64, MapDataType.S64
    F8E4M3 = ml_dtypes.float8_e4m3fn, MapDataType.U8
    F8E5M2 = ml_dtypes.float8_e5m2, MapDataType.U8
    F16 = np.float16, MapDataType.F16
    BF16 = ml_dtypes.bfloat16, MapDataType.BF16
    F32 = np.float32, MapDataType.F32
    F64 = np.float64, MapDataType.F64

    def __init__(self, scalar_type: type, map_type: MapDataType) -> None:
        self.dtype: np.dtype[Any] = np.dtype(scalar_type)
        self.map_type = map_type
        self.bytes = self.dtype.itemsize
        self.is_float = "float" in self.dtype.name
        self.is_signed_integer = self.dtype.kind == "i"

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return f"Element.{self.name}"


ELEMENTS_BY_DTYPE_NAME = {element.dtype.name: element for element in Element}
