"""3×3 and 3×3×3 convolutions on the CPU with a quarter of the multiplications: F(4×4, 3×3) of Lavin and Gray (2016).

Each plane is cut into tiles of 4×4 outputs, whose 6×6 inputs are transformed to 36 points. At each point, the
convolution is a matrix product over channels and depth taps. Its *rows* are the tiles in depth-first order, with a
zero row between two columns of tiles if there are depth taps, so that the inputs of a row are contiguous.
Arrays are (batch, depth, height, width, channels). A *panel* is `LANES` output channels.
"""

import numpy as np

from pca_synth.networks.cpu_threads import compile_kernel, get_part_bounds
from pca_synth.networks.vector_kernels import BLOCK_ROWS, LANES, define_tile_transform, multiply_block

TILE_WIDTH, INPUT_WIDTH, POINT_COUNT = 4, 6, 36
# Rows that are transformed and multiplied together, while they are in the cache.
CHUNK_ROWS = 32
INPUT_MATRIX = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
OUTPUT_MATRIX = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
KERNEL_MATRIX = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24

_transform_input = define_tile_transform(INPUT_MATRIX)
_transform_output, _transform_output_gradient = map(define_tile_transform, (OUTPUT_MATRIX, OUTPUT_MATRIX.T))
_transform_kernel, _transform_kernel_gradient = map(define_tile_transform, (KERNEL_MATRIX, KERNEL_MATRIX.T))


@compile_kernel
def count_rows(shape: tuple[int, ...], tap_count: int) -> int:
    return shape[0] * -(-shape[2] // TILE_WIDTH) * -(-shape[3] // TILE_WIDTH) * (shape[1] + tap_count // 2)


@compile_kernel
def _locate_tile(shape: tuple[int, ...], tap_count: int, row: int) -> tuple[int, int, int]:
    """The index of the plane, or -1 for a zero row, and the top and left of the tile's outputs."""
    column, z = divmod(row, shape[1] + tap_count // 2)
    line, x = divmod(column, -(-shape[3] // TILE_WIDTH))
    sample, y = divmod(line, -(-shape[2] // TILE_WIDTH))
    is_inside = 0 <= sample < shape[0] and z < shape[1]
    return sample * shape[1] + z if is_inside else -1, TILE_WIDTH * y, TILE_WIDTH * x


@compile_kernel
def _copy_tile(array: np.ndarray, plane: int, top: int, left: int, tile: np.ndarray, size: int, is_read: bool) -> None:
    """Copy a flat `tile` of `size`² voxels. Beyond `array`, it reads zeros and writes nothing.

    Callers pass numpy scalars, since numba would compile this again for each literal.
    """
    _, _, height, width, channels = array.shape
    first, last, values = max(-left, 0), min(width - left, size), array.reshape(-1)
    for index in range(len(tile) * is_read):
        tile[index] = 0
    for y in range(max(-top, 0), min(height - top, size) * (plane >= 0)):
        line = values[((plane * height + top + y) * width + left + first) * channels :]
        tile_line = tile[(y * size + first) * channels :]
        source, target = (line, tile_line) if is_read else (tile_line, line)
        for index in range((last - first) * channels):
            target[index] = source[index]


@compile_kernel
def _allocate_points(size: int) -> np.ndarray:
    # The padding keeps the points from sharing cache sets.
    return np.zeros((POINT_COUNT, size + LANES), np.float32)


@compile_kernel
def _transform_inputs(inputs: np.ndarray, tap_count: int, start: int, points: np.ndarray) -> None:
    """Fill `points` (point, row, channel) for the chunk that begins at row `start`."""
    _, _, height, width, channels = inputs.shape
    tile, values, stride = np.empty(POINT_COUNT * channels, np.float32), inputs.reshape(-1), points.shape[1]
    for row in range(CHUNK_ROWS + tap_count - 1):
        plane, top, left = _locate_tile(inputs.shape, tap_count, start + row - tap_count // 2)
        array, first, length = values, (plane * height + top - 1) * width + left - 1, width
        if not (plane >= 0 and 0 < top < height - TILE_WIDTH and 0 < left < width - TILE_WIDTH):
            _copy_tile(inputs, plane, top - 1, left - 1, tile, np.intp(INPUT_WIDTH), np.bool_(True))
            array, first, length = tile, 0, INPUT_WIDTH
        for channel in range(0, channels, LANES):
            source, target = first * channels + channel, row * channels + channel
            _transform_input(array, source, length * channels, channels, points, target, INPUT_WIDTH * stride, stride)


@compile_kernel
def transform_kernels(kernels: np.ndarray, points: np.ndarray, is_gradient: bool) -> None:
    """From `kernels` (3, 3, size) to `points` (36, size or more), or for a gradient the reverse."""
    size, stride = kernels.shape[2], points.shape[1]
    for offset in range(0, size, LANES):
        if is_gradient:
            _transform_kernel_gradient(points, offset, INPUT_WIDTH * stride, stride, kernels, offset, 3 * size, size)
        else:
            _transform_kernel(kernels, offset, 3 * size, size, points, offset, INPUT_WIDTH * stride, stride)


@compile_kernel
def convolve_part(
    part: int, part_count: int, inputs: np.ndarray, tap_count: int, weights: np.ndarray, outputs: np.ndarray
) -> None:
    """`weights` are (1, point, panel × tap × input channel × lane)."""
    first_row, last_row = get_part_bounds(count_rows(inputs.shape, tap_count), part, part_count)
    input_channels, (_, _, height, width, channels) = inputs.shape[4], outputs.shape
    sources, sums = _allocate_points((CHUNK_ROWS + 2) * input_channels), _allocate_points(CHUNK_ROWS * channels)
    tile, values = np.empty(TILE_WIDTH**2 * channels, np.float32), outputs.reshape(-1)
    inner_count, stride = tap_count * input_channels, sums.shape[1]
    for start in range(first_row, last_row, CHUNK_ROWS):
        _transform_inputs(inputs, tap_count, start, sources)
        row_count = min(CHUNK_ROWS, last_row - start)
        for point in range(POINT_COUNT):
            for channel in range(0, channels, LANES):
                panel = point * weights.shape[2] + channel * inner_count
                for row in range(0, row_count, BLOCK_ROWS):
                    source = point * sources.shape[1] + row * input_channels
                    target = point * stride + channel * CHUNK_ROWS + row * LANES
                    multiply_block(sources, source, input_channels, 1, weights, panel, inner_count, sums, target, False)
        for row in range(row_count):
            plane, top, left = _locate_tile(outputs.shape, tap_count, start + row)
            is_inside = plane >= 0 and top + TILE_WIDTH <= height and left + TILE_WIDTH <= width
            array, first, length = (
                (values, (plane * height + top) * width + left, width) if is_inside else (tile, 0, TILE_WIDTH)
            )
            for channel in range(0, channels, LANES):
                source, target = channel * CHUNK_ROWS + row * LANES, first * channels + channel
                _transform_output(
                    sums, source, INPUT_WIDTH * stride, stride, array, target, length * channels, channels
                )
            if not is_inside:
                _copy_tile(outputs, plane, top, left, tile, np.intp(TILE_WIDTH), np.bool_(False))


@compile_kernel
def correlate_part(
    part: int, part_count: int, inputs: np.ndarray, tap_count: int, sums: np.ndarray, gradients: np.ndarray
) -> None:
    """Set `sums[part]` to its share of the gradient of the weights of `convolve_part`, given that of the outputs."""
    first_row, last_row = get_part_bounds(count_rows(inputs.shape, tap_count), part, part_count)
    input_channels, channels = inputs.shape[4], gradients.shape[4]
    sources, points = _allocate_points((CHUNK_ROWS + 2) * input_channels), _allocate_points(CHUNK_ROWS * channels)
    tile = np.empty(TILE_WIDTH**2 * channels, np.float32)
    inner_count, stride = tap_count * input_channels, points.shape[1]
    for start in range(first_row, last_row, CHUNK_ROWS):
        _transform_inputs(inputs, tap_count, start, sources)
        row_count, is_added = min(CHUNK_ROWS, last_row - start), start > first_row
        for row in range(row_count):
            plane, top, left = _locate_tile(gradients.shape, tap_count, start + row)
            _copy_tile(gradients, plane, top, left, tile, np.intp(TILE_WIDTH), np.bool_(True))
            for channel in range(0, channels, LANES):
                target = channel * CHUNK_ROWS + row * LANES
                _transform_output_gradient(
                    tile, channel, TILE_WIDTH * channels, channels, points, target, INPUT_WIDTH * stride, stride
                )
        for point in range(POINT_COUNT):
            for channel in range(0, channels, LANES):
                panel = point * stride + channel * CHUNK_ROWS
                for inner in range(0, inner_count, BLOCK_ROWS):
                    source = point * sources.shape[1] + inner
                    target = (part * POINT_COUNT + point) * sums.shape[2] + channel * inner_count + inner * LANES
                    multiply_block(sources, source, 1, input_channels, points, panel, row_count, sums, target, is_added)
