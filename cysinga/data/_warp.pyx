# cython: wraparound=False
"""Affine maps of images. They run on the caller's thread, and leave the pool to training.

Images are (samples, channels, height, width). A sample's (2, 3) matrix takes the (row, column, 1)
of a new pixel to the place that it comes from.
"""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

import numpy as np

ctypedef fused pixel:
    uint8_t
    float

ctypedef fused bits:
    uint8_t
    uint16_t
    uint32_t
    uint64_t


def warped(images, matrices):
    """Bilinear, with zeros around the image."""
    is_bytes = images.dtype == np.uint8
    count, channels, height, width = images.shape
    # With a margin, no pixel needs a test of its own.
    padded = np.zeros((count, channels, height + 3, width + 3), np.uint8 if is_bytes else "f4")
    padded[:, :, 1:-2, 1:-2] = images
    result, matrices = np.empty(images.shape, padded.dtype), np.ascontiguousarray(matrices, "f4")
    if is_bytes:
        interpolate[uint8_t](result, padded, matrices)
    else:
        interpolate[float](result, padded, matrices)
    return (result if is_bytes or images.dtype.kind == "f" else np.rint(result)).astype(
        images.dtype, copy=False
    )


cdef int interpolate(
    pixel[:, :, :, ::1] result, const pixel[:, :, :, ::1] padded, const float[:, :, ::1] matrices
) except -1:
    cdef Py_ssize_t n, c, i, j, height = result.shape[2], width = result.shape[3]
    cdef Py_ssize_t below = padded.shape[3]
    cdef int top, left
    cdef float row, column, upper, lower
    cdef const pixel* corner
    with nogil:
        for n in range(result.shape[0]):
            for i in range(height):
                for j in range(width):
                    row = matrices[n, 0, 0] * i + matrices[n, 0, 1] * j + matrices[n, 0, 2] + 1
                    column = matrices[n, 1, 0] * i + matrices[n, 1, 1] * j + matrices[n, 1, 2] + 1
                    row = min(max(row, <float>0), <float>height + 1)
                    column = min(max(column, <float>0), <float>width + 1)
                    top, left = <int>row, <int>column
                    row, column = row - top, column - left
                    for c in range(result.shape[1]):
                        corner = &padded[n, c, top, left]
                        upper = corner[0] + column * (corner[1] - corner[0])
                        lower = corner[below] + column * (corner[below + 1] - corner[below])
                        upper += row * (lower - upper)
                        if pixel is uint8_t:
                            upper += <float>0.5
                        result[n, c, i, j] = <pixel>upper
    return 0


def warped_masks(masks, matrices, fill):
    """By the nearest pixel, with `fill` around the mask."""
    result, kind = np.full(masks.shape, fill, masks.dtype), f"u{masks.itemsize}"
    source, matrices = np.ascontiguousarray(masks).view(kind), np.ascontiguousarray(matrices, "f4")
    if masks.itemsize == 1:
        pick[uint8_t](result.view(kind), source, matrices)
    elif masks.itemsize == 2:
        pick[uint16_t](result.view(kind), source, matrices)
    elif masks.itemsize == 4:
        pick[uint32_t](result.view(kind), source, matrices)
    else:
        pick[uint64_t](result.view(kind), source, matrices)
    return result


cdef int pick(
    bits[:, :, :, ::1] result, const bits[:, :, :, ::1] masks, const float[:, :, ::1] matrices
) except -1:
    cdef Py_ssize_t n, c, i, j, height = result.shape[2], width = result.shape[3]
    cdef double row, column
    with nogil:
        for n in range(result.shape[0]):
            for i in range(height):
                for j in range(width):
                    row = matrices[n, 0, 0] * i + matrices[n, 0, 1] * j + matrices[n, 0, 2] + 0.5
                    column = matrices[n, 1, 0] * i + matrices[n, 1, 1] * j + matrices[n, 1, 2] + 0.5
                    if 0 <= row < height and 0 <= column < width:
                        for c in range(result.shape[1]):
                            result[n, c, i, j] = masks[n, c, <Py_ssize_t>row, <Py_ssize_t>column]
    return 0
