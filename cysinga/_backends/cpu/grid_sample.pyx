"""Linear sampling of images. `_ops/grid_sample.py` describes the launches."""

from cython cimport floating
from libc.math cimport floor
from libc.stdint cimport int64_t
from libc.string cimport memset

from cysinga._backends.cpu.runtime cimport parallel, register
from cysinga._launch cimport CS_FLOAT32, CS_FLOAT64, cs_launch, cs_size


cdef void sample(const cs_launch* launch, floating* out, int64_t image) noexcept nogil:
    """`out` is y or, going back, the gradient of the places."""
    cdef int first = launch.outputs, corner
    cdef bint goes_back = first == 2
    cdef const int64_t* shape = launch.views[first].shape
    cdef int64_t height = shape[1], width = shape[2], channels = shape[3], c, at, row, column
    cdef int64_t size = height * width * channels
    cdef int64_t count = cs_size(&launch.views[first + 1]) // (2 * shape[0])
    cdef const floating* x = <const floating*>launch.views[first].data + image * size
    cdef const floating* place = <const floating*>launch.views[first + 1].data + image * count * 2
    cdef const floating* dy = NULL
    cdef floating* dx = NULL
    cdef floating across, down, by_column, by_row, weight, pull
    out += image * count * (2 if goes_back else channels)
    if goes_back:
        dy = <const floating*>launch.views[4].data + image * count * channels
        if launch.views[1].data:
            dx = <floating*>launch.views[1].data + image * size
            memset(dx, 0, size * sizeof(floating))
    for _ in range(count):
        across, down = place[0] - floor(place[0]), place[1] - floor(place[1])
        weight = 0 * across * down  # NaN, where the place is not finite
        for c in range(2 if goes_back else channels):
            out[c] = weight
        if -1 <= place[0] < width and -1 <= place[1] < height:
            for corner in range(4):
                row = <int64_t>floor(place[1]) + corner // 2
                column = <int64_t>floor(place[0]) + corner % 2
                if not (0 <= row < height and 0 <= column < width):
                    continue
                by_row = down if corner // 2 else 1 - down
                by_column = across if corner % 2 else 1 - across
                weight, at, pull = by_row * by_column, (row * width + column) * channels, 0
                if not goes_back:
                    for c in range(channels):
                        out[c] += weight * x[at + c]
                    continue
                for c in range(channels):
                    pull += dy[c] * x[at + c]
                out[0] += pull * (by_row if corner % 2 else -by_row)
                out[1] += pull * (by_column if corner // 2 else -by_column)
                for c in range(channels if dx else 0):
                    dx[at + c] += weight * dy[c]
        place += 2
        out += 2 if goes_back else channels
        dy += channels if goes_back else 0


cdef void sample_image(void* data, int64_t image, int thread) noexcept nogil:
    cdef const cs_launch* launch = <cs_launch*>data
    if launch.views[0].dtype == CS_FLOAT32:
        sample(launch, <float*>launch.views[0].data, image)
    else:
        sample(launch, <double*>launch.views[0].data, image)


cdef void run(cs_launch* launch) noexcept nogil:
    parallel(launch.threads, launch.views[0].shape[0], sample_image, launch)


for name in b"grid_sample", b"grid_sample_gradient":
    register(name, run, NULL, (CS_FLOAT32, CS_FLOAT64))
