"""Sampling of images. `_ops/grid_sample.py` describes the launches."""

from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memset

from cysinga._backends.cpu.runtime cimport parallel, register
from cysinga._launch cimport CS_FLOAT32, CS_FLOAT64, cs_launch, cs_size


cdef void sample(const cs_launch* launch, floating* out, int64_t image) noexcept nogil:
    """`out` is y or, going back, the gradient of the weights."""
    cdef int first = launch.outputs
    cdef bint goes_back = first == 2
    cdef const int64_t* shape = launch.views[first].shape
    cdef int64_t height = shape[1], width = shape[2], channels = shape[3], c, at, point
    cdef int64_t size = height * width * channels, taps = launch.views[first + 1].shape[1]
    cdef int64_t plane = cs_size(&launch.views[first + 1]) // (2 * taps), count = plane // shape[0]
    cdef int64_t row, column, across, down
    cdef const floating* x = <const floating*>launch.views[first].data + image * size
    cdef const floating* numbers = <const floating*>launch.views[first + 1].data
    cdef const floating* weights = <const floating*>launch.views[first + 2].data
    cdef const floating* dy = NULL
    cdef floating* y = NULL
    cdef floating* dx = NULL
    cdef floating weight, pull
    if goes_back and launch.views[1].data:
        dx = <floating*>launch.views[1].data + image * size
        memset(dx, 0, size * sizeof(floating))
    for point in range(image * count, (image + 1) * count):
        if goes_back:
            dy = <const floating*>launch.views[5].data + point * channels
            for c in range(2 * taps):
                out[c * plane + point] = 0
        else:
            y = out + point * channels
            weight = 0 * weights[point] * weights[taps * plane + point]  # a NaN is passed on
            for c in range(channels):
                y[c] = weight
        for row in range(taps):
            down = (taps + row) * plane + point
            if not 0 <= numbers[down] < height:
                continue
            for column in range(taps):
                across = column * plane + point
                if not 0 <= numbers[across] < width:
                    continue
                at = (<int64_t>numbers[down] * width + <int64_t>numbers[across]) * channels
                weight, pull = weights[down] * weights[across], 0
                if not goes_back:
                    for c in range(channels):
                        y[c] += weight * x[at + c]
                    continue
                for c in range(channels):
                    pull += dy[c] * x[at + c]
                out[across] += pull * weights[down]
                out[down] += pull * weights[across]
                for c in range(channels if dx else 0):
                    dx[at + c] += weight * dy[c]


cdef void sample_image(void* data, int64_t image, int thread) noexcept nogil:
    cdef const cs_launch* launch = <cs_launch*>data
    if launch.views[0].dtype == CS_FLOAT32:
        sample(launch, <float*>launch.views[0].data, image)
    else:
        sample(launch, <double*>launch.views[0].data, image)


cdef void run(cs_launch* launch) noexcept nogil:
    parallel(launch.threads, launch.views[launch.outputs].shape[0], sample_image, launch)


for name in b"grid_sample", b"grid_sample_gradient":
    register(name, run, NULL, (CS_FLOAT32, CS_FLOAT64))
