"""Emitting LLVM's vector instructions in numba intrinsics. LLVM maps them to the registers of any CPU."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

FAST_MATH_FLAGS = ("contract", "nsz")


def get_pointers(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> list[Any]:
    """`arguments`, with each array replaced by the pointer to its data."""
    return [
        context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def load_unaligned(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1)


def store_unaligned(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def select_lanes(builder: Any, vector: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, len(indices))(list(indices)))


def broadcast_scalar(builder: Any, scalar: Any, lane_count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(None), scalar, cgutils.int32_t(0))
    return select_lanes(builder, vector, [0] * lane_count)


def multiply_add(builder: Any, first: Any, second: Any, total: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=FAST_MATH_FLAGS), flags=FAST_MATH_FLAGS)
