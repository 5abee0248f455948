"""Two numba intrinsics on vectors of `LANES` channels.

Numba's own vectoriser does not keep a block of sums in registers, which a matrix product needs to approach the CPU's
peak. Arguments are contiguous float32 arrays with offsets and strides in elements, and bounds are not checked.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pca_synth.geometry.llvm_vectors import (
    broadcast_scalar,
    get_pointers,
    load_unaligned,
    multiply_add,
    store_unaligned,
)

LANES, BLOCK_ROWS = 16, 4
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


def _locate_element(builder: Any, pointer: Any, offset: Any, *terms: tuple[Any, Any]) -> Any:
    """The address at `offset` plus each (index, stride) product in `terms`."""
    for term in terms:
        index, stride = (offset.type(factor) if isinstance(factor, int) else factor for factor in term)
        offset = builder.add(offset, builder.mul(index, stride))
    return builder.gep(pointer, [offset])


def _load_vector(builder: Any, address: Any) -> Any:
    return load_unaligned(builder, address, _VECTOR)


def _add_scaled(builder: Any, scalar: Any, vector: Any, total: Any) -> Any:
    return multiply_add(builder, broadcast_scalar(builder, scalar, LANES), vector, total)


def define_tile_transform(matrix: np.ndarray) -> Callable[..., None]:
    """An intrinsic for `matrix @ tile @ matrix.T`, unrolled and without the zero coefficients.

    It takes (array, offset, row stride, column stride) of the source tile, and then the same of the target.
    """

    def transform_line(builder: Any, vectors: Sequence[Any]) -> list[Any]:
        totals = [_VECTOR(None)] * len(matrix)
        for row, column in np.argwhere(matrix):
            coefficient = ir.FloatType()(float(matrix[row, column]))
            totals[row] = _add_scaled(builder, coefficient, vectors[column], totals[row])
        return totals

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> None:
        values, indices = get_pointers(context, builder, signature, arguments), range(matrix.shape[1])

        def locate_vector(tile: Sequence[Any], row: int, column: int) -> Any:
            return _locate_element(builder, tile[0], tile[1], (row, tile[2]), (column, tile[3]))

        rows = [
            transform_line(builder, [_load_vector(builder, locate_vector(values, row, column)) for column in indices])
            for row in indices
        ]
        for column, vectors in enumerate(zip(*rows, strict=True)):
            for row, vector in enumerate(transform_line(builder, vectors)):
                store_unaligned(builder, vector, locate_vector(values[4:], row, column))

    @intrinsic
    def transform_tile(_: Any, source: Any, a: Any, b: Any, c: Any, target: Any, d: Any, e: Any, f: Any) -> Any:
        return types.void(source, *[types.intp] * 3, target, *[types.intp] * 3), generate_code

    return transform_tile


@intrinsic
def multiply_block(
    _: Any,
    left: Any,
    left_offset: Any,
    row_stride: Any,
    inner_stride: Any,
    right: Any,
    right_offset: Any,
    inner_count: Any,
    result: Any,
    result_offset: Any,
    accumulate: Any,
) -> Any:
    """`left` (`BLOCK_ROWS`, `inner_count`) times `right` (`inner_count`, `LANES`), stored in or added to `result`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> None:
        a, a_offset, a_row, a_inner, b, b_offset, count, c, c_offset, is_added = get_pointers(
            context, builder, signature, arguments
        )
        addresses = [_locate_element(builder, c, c_offset, (row, LANES)) for row in range(BLOCK_ROWS)]
        totals = [
            cgutils.alloca_once_value(builder, builder.select(is_added, _load_vector(builder, each), _VECTOR(None)))
            for each in addresses
        ]
        with cgutils.for_range(builder, count) as loop:
            vector = _load_vector(builder, _locate_element(builder, b, b_offset, (loop.index, LANES)))
            for row, total in enumerate(totals):
                scalar = builder.load(_locate_element(builder, a, a_offset, (row, a_row), (loop.index, a_inner)))
                builder.store(_add_scaled(builder, scalar, vector, builder.load(total)), total)
        for total, address in zip(totals, addresses, strict=True):
            store_unaligned(builder, builder.load(total), address)

    index = types.intp
    return types.void(left, index, index, index, right, index, index, result, index, types.boolean), generate_code
