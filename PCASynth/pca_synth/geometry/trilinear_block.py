"""Trilinear interpolation at `BLOCK_SIZE` points at once, as a numba intrinsic.

Numba's vectoriser leaves such scattered loads scalar. Here the two neighbours along a row are one load, and the
arithmetic is on vectors, which takes a third off the time of a warp.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pca_synth.geometry.llvm_vectors import (
    broadcast_scalar,
    get_pointers,
    load_unaligned,
    multiply_add,
    select_lanes,
    store_unaligned,
)

BLOCK_SIZE = 8
_INDEX = cgutils.int32_t
_FLOATS, _INDICES = ir.VectorType(ir.FloatType(), BLOCK_SIZE), ir.VectorType(_INDEX, BLOCK_SIZE)


def _gather_pairs(builder: Any, row: Any, indices: Sequence[Any], dtype: Any) -> list[Any]:
    """`row[indices]` and `row[indices + 1]` in single precision."""
    # A double is loaded straight into a vector register.
    pair_type = ir.DoubleType() if dtype == types.float32 else ir.IntType(2 * dtype.bitwidth)
    pairs = ir.VectorType(pair_type, BLOCK_SIZE)(None)
    for lane, index in enumerate(indices):
        pair = load_unaligned(builder, builder.gep(row, [index]), pair_type)
        pairs = builder.insert_element(pairs, pair, _INDEX(lane))
    values = builder.bitcast(pairs, ir.VectorType(row.type.pointee, 2 * BLOCK_SIZE))
    halves = [select_lanes(builder, values, range(first, 2 * BLOCK_SIZE, 2)) for first in (0, 1)]
    if isinstance(dtype, types.Integer):
        return [(builder.sitofp if dtype.signed else builder.uitofp)(half, _FLOATS) for half in halves]
    return halves


def _interpolate_block(
    builder: Any, source: Any, dtype: Any, strides: Sequence[Any], corners: Any, weights: Sequence[Any], fill: Any
) -> Any:
    """`corners` is the address of the block's first."""
    is_outside, zero = builder.icmp_signed("<", load_unaligned(builder, corners, _INDICES), _INDICES(None)), _INDEX(0)
    # Loading them again is faster than extracting them from the vector.
    scalars = [builder.load(builder.gep(corners, [_INDEX(lane)])) for lane in range(BLOCK_SIZE)]
    indices = [builder.select(builder.icmp_signed("<", each, zero), zero, each) for each in scalars]

    def interpolate_axis(address: Any, axis: int) -> Any:
        if axis == 2:
            low, high = _gather_pairs(builder, address, indices, dtype)
        else:
            low, high = (interpolate_axis(each, axis + 1) for each in (address, builder.gep(address, [strides[axis]])))
        return multiply_add(builder, weights[axis], builder.fsub(high, low), low)

    return builder.select(is_outside, broadcast_scalar(builder, fill, BLOCK_SIZE), interpolate_axis(source, 0))


@intrinsic
def interpolate_points(_: Any, values: Any, strides: Any, corners: Any, fractions: Any, fill: Any, result: Any) -> Any:
    """Interpolate the flat `values`, whose plane and row `strides` are given, into `result`. Bounds are not checked.

    `corners` (int32) holds the flat index of each point's lower neighbour, or a negative number for `fill`. Its length
    is a multiple of `BLOCK_SIZE`. `fractions` is a tuple of one float32 array per axis: the upper neighbours' weights.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> None:
        source, stride_tuple, lower, fraction_tuple, fill_value, target = get_pointers(
            context, builder, signature, arguments
        )
        count = context.make_array(corners)(context, builder, arguments[2]).nitems
        steps, arrays = cgutils.unpack_tuple(builder, stride_tuple), cgutils.unpack_tuple(builder, fraction_tuple)
        pointers = [context.make_array(fractions.dtype)(context, builder, each).data for each in arrays]
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(BLOCK_SIZE)) as (start, _):
            weights = [load_unaligned(builder, builder.gep(each, [start]), _FLOATS) for each in pointers]
            indices = builder.gep(lower, [start])
            block = _interpolate_block(builder, source, values.dtype, steps, indices, weights, fill_value)
            store_unaligned(builder, block, builder.gep(target, [start]))

    if values.dtype not in (types.float32, types.int16, types.uint8):
        return None
    return types.void(values, strides, corners, fractions, types.float32, result), generate_code
