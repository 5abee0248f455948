"""The kernels as compiled single-precision loops. Each is single-threaded; callers run jobs in parallel.

Inner loops run over one-dimensional slices from index zero, which is the form that LLVM vectorises.
"""

from typing import Any

import numpy as np
from numba import float32, int32, njit, uint64

from pca_synth.geometry.trilinear_block import BLOCK_SIZE, interpolate_points

# All of fast-math except the assumption that NaN, which marks missing data, never occurs.
compile_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "arcp", "nsz"})

ZERO, HALF, ONE, OUTSIDE = np.float32(0), np.float32(0.5), np.float32(1), np.int32(-1)
Planes = tuple[np.ndarray, np.ndarray, np.ndarray]
"""One flat plane for each axis."""


@compile_kernel
def _split_position(position: Any, length: Any) -> tuple[Any, Any, Any]:
    """The index of the lower neighbour, the weight of the upper one, and the distance beyond the ends of the axis."""
    last, last_corner = length - ONE, max(length - ONE - ONE, ZERO)
    clamped = position if position > ZERO else ZERO
    clamped = clamped if clamped < last else last
    corner = int32(clamped if clamped < last_corner else last_corner)
    return corner, clamped - float32(corner), abs(position - clamped)


@compile_kernel
def _locate_neighbours(
    matrix: np.ndarray,
    indices: Planes,
    lengths: tuple[int, ...],
    strides: tuple[int, int],
    max_overshoot: float,
    corners: np.ndarray,
    fractions: Planes,
) -> None:
    """For one output plane, the flat index of each lower neighbour, or `OUTSIDE`, and the upper neighbours' weights."""
    (a0, a1, a2, a3), (b0, b1, b2, b3), (c0, c1, c2, c3) = matrix[0], matrix[1], matrix[2]
    depth, height, width = float32(lengths[0]), float32(lengths[1]), float32(lengths[2])
    plane_stride, row_stride = int32(strides[0]), int32(strides[1])
    for i in range(len(indices[0])):
        z, y, x = indices[0][i], indices[1][i], indices[2][i]
        corner0, fractions[0][i], overshoot0 = _split_position(a3 + a0 * z + a1 * y + a2 * x, depth)
        corner1, fractions[1][i], overshoot1 = _split_position(b3 + b0 * z + b1 * y + b2 * x, height)
        corner2, fractions[2][i], overshoot2 = _split_position(c3 + c0 * z + c1 * y + c2 * x, width)
        is_outside = (overshoot0 > max_overshoot) | (overshoot1 > max_overshoot) | (overshoot2 > max_overshoot)
        corners[i] = OUTSIDE if is_outside else int32(corner0 * plane_stride + corner1 * row_stride + corner2)


@compile_kernel
def _allocate_planes(size: int) -> Planes:
    return np.zeros(size, np.float32), np.zeros(size, np.float32), np.zeros(size, np.float32)


@compile_kernel
def _warp_array(
    source: np.ndarray,
    lengths: tuple[int, ...],
    matrix: np.ndarray,
    offsets: np.ndarray,
    max_overshoot: float,
    fill: float,
    result: np.ndarray,
) -> None:
    """`lengths` are those of the source's axes, which must be padded to at least 2."""
    channels, depth, height, width = result.shape
    plane, strides = height * width, (source.shape[2] * source.shape[3], source.shape[3])
    values, output = source.reshape(channels, -1), result.reshape(channels, -1)
    shifts = offsets.reshape(3, offsets.size // 3)
    padded_size = plane + -plane % BLOCK_SIZE
    corners, last_plane = np.full(padded_size, OUTSIDE), np.empty(padded_size, np.float32)
    lattice, shifted, fractions = _allocate_planes(plane), _allocate_planes(plane), _allocate_planes(padded_size)
    for y in range(height):
        for x in range(width):
            lattice[1][y * width + x], lattice[2][y * width + x] = y, x
    for z in range(depth):
        lattice[0][:] = z
        for axis in range(3 if offsets.size else 0):
            base, shift, total = lattice[axis], shifts[axis, z * plane :], shifted[axis]
            for i in range(plane):
                total[i] = base[i] + shift[i]
        indices = shifted if offsets.size else lattice
        _locate_neighbours(matrix, indices, lengths, strides, max_overshoot, corners, fractions)
        for channel in range(channels):
            # The padding is written to the next plane, which is computed later.
            target = output[channel, z * plane :]
            has_room = len(target) >= padded_size
            interpolate_points(values[channel], strides, corners, fractions, fill, target if has_room else last_plane)
            _copy_values(last_plane, target, 0 if has_room else plane)


@compile_kernel
def _add_force(offsets: np.ndarray, fixed: np.ndarray, warped: np.ndarray, alpha: float, noise: float) -> None:
    """Updates interior voxels only: central differences are undefined on the boundary."""
    _, depth, height, width = offsets.shape
    if min(depth, height, width) < 3:
        return
    f, m, shifts = fixed.reshape(-1), warped.reshape(-1), offsets.reshape(3, -1)
    plane = height * width
    count = plane - 2 * width
    interior = np.full(count, HALF)
    interior[::width] = 0
    interior[width - 1 :: width] = 0
    slice_stride, row_stride, one = uint64(plane), uint64(width), uint64(1)
    force0, force1, force2 = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    for z in range(1, depth - 1):
        first = z * plane + width
        for n in range(count):
            i = uint64(first + n)
            f0 = f[i + slice_stride] - f[i - slice_stride]
            f1 = f[i + row_stride] - f[i - row_stride]
            f2 = f[i + one] - f[i - one]
            m0 = m[i + slice_stride] - m[i - slice_stride]
            m1 = m[i + row_stride] - m[i - row_stride]
            m2 = m[i + one] - m[i - one]
            difference = m[i] - f[i]
            damping = alpha * alpha * difference * difference + noise
            scale = -difference * interior[n]
            fixed_scale = scale / (HALF * HALF * (f0 * f0 + f1 * f1 + f2 * f2) + damping)
            moving_scale = scale / (HALF * HALF * (m0 * m0 + m1 * m1 + m2 * m2) + damping)
            force0[n] = fixed_scale * f0 + moving_scale * m0
            force1[n] = fixed_scale * f1 + moving_scale * m1
            force2[n] = fixed_scale * f2 + moving_scale * m2
        for axis, force in enumerate((force0, force1, force2)):
            target = shifts[axis, first:]
            for n in range(count):
                target[n] += force[n] if force[n] == force[n] else ZERO


@compile_kernel
def _filter_axis(padded: np.ndarray, stride: int, taps: np.ndarray, result: np.ndarray) -> None:
    """Seven taps `stride` apart. `padded` begins three strides before `result`."""
    w0, w1, w2, w3 = taps[0], taps[1], taps[2], taps[3]
    a, b, c, d = padded, padded[stride:], padded[2 * stride :], padded[3 * stride :]
    e, f, g = padded[4 * stride :], padded[5 * stride :], padded[6 * stride :]
    for i in range(len(result)):
        result[i] = w0 * d[i] + w1 * (c[i] + e[i]) + w2 * (b[i] + f[i]) + w3 * (a[i] + g[i])


@compile_kernel
def _copy_values(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@compile_kernel
def _smooth_array(array: np.ndarray, taps: np.ndarray) -> None:
    channels, depth, height, width = array.shape
    plane, padded_width = height * width, width + 6
    planes = np.empty((depth + 6) * plane, np.float32)
    rows = np.empty((height + 6) * width, np.float32)
    filtered_plane, padded_rows = np.empty(plane, np.float32), np.zeros(height * padded_width + 6, np.float32)
    filtered = np.empty(height * padded_width, np.float32)
    for channel in range(channels):
        values = array[channel].reshape(-1)
        for z in range(-3, depth + 3):
            _copy_values(values[min(max(z, 0), depth - 1) * plane :], planes[(z + 3) * plane :], plane)
        for z in range(depth):
            _filter_axis(planes[z * plane :], plane, taps, rows[3 * width : 3 * width + plane])
            for edge in range(3):
                _copy_values(rows[3 * width :], rows[edge * width :], width)
                _copy_values(rows[(height + 2) * width :], rows[(height + 3 + edge) * width :], width)
            _filter_axis(rows, width, taps, filtered_plane)
            # Rows are edge-padded and concatenated, so that one loop filters them all.
            for y in range(height):
                for x in range(width):
                    padded_rows[uint64(y * padded_width + 3 + x)] = filtered_plane[uint64(y * width + x)]
                for edge in range(3):
                    padded_rows[y * padded_width + edge] = filtered_plane[y * width]
                    padded_rows[y * padded_width + width + 3 + edge] = filtered_plane[y * width + width - 1]
            _filter_axis(padded_rows, 1, taps, filtered)
            for y in range(height):
                for x in range(width):
                    values[uint64(z * plane + y * width + x)] = filtered[uint64(y * padded_width + x)]


class CpuKernels:
    def upload_array(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == bool:
            array = array.view(np.uint8)
        # numba would compile a specialisation for each further dtype, and for read-only arrays.
        is_supported = array.dtype in (np.uint8, np.int16)
        return np.require(array, array.dtype if is_supported else np.float32, ["C", "W"])

    def download_array(self, array: np.ndarray) -> np.ndarray:
        return array

    def warp_array(
        self,
        source: np.ndarray,
        matrix: np.ndarray,
        shape: tuple[int, ...],
        offsets: np.ndarray | None = None,
        fill: float | None = None,
    ) -> np.ndarray:
        result = np.empty((len(source), *shape), np.float32)
        if offsets is None:
            offsets = np.empty((3, 0, 0, 0), np.float32)
        max_overshoot = np.float32(np.inf if fill is None else 0.5)
        lengths, matrix = source.shape[1:], np.array(matrix, np.float32, order="C")
        if min(lengths) < 2:
            source = np.pad(source, [(0, 0), *((0, int(length < 2)) for length in lengths)], "edge")
        _warp_array(self.upload_array(source), lengths, matrix, offsets, max_overshoot, np.float32(fill or 0), result)
        return result

    def add_force(self, offsets: np.ndarray, fixed: np.ndarray, warped: np.ndarray, alpha: float, noise: float) -> None:
        _add_force(offsets, fixed, warped, np.float32(alpha), np.float32(noise))

    def smooth_array(self, array: np.ndarray, taps: np.ndarray) -> np.ndarray:
        _smooth_array(array, taps)
        return array


CPU = CpuKernels()
