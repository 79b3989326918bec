"""The general convolution: unfold windows into rows, then multiply with BLAS.

It takes every stride, dilation and grouping, in float32 and float64. Its operands are those of the
fast kernels: y is channels-last, as is a gradient of x; x and the filters have any strides.
"""

from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memset

from cysinga._blas cimport Layout, gemm
from cysinga._backends.cpu.runtime cimport (
    CS_CALLS_BLAS,
    CS_DECLINE,
    CS_DILATION_H,
    CS_DILATION_W,
    CS_FLUSHES_DENORMALS,
    CS_GROUPS,
    CS_PAD_H,
    CS_PAD_W,
    CS_STRIDE_H,
    CS_STRIDE_W,
    cs_arena,
    cs_take,
    parallel,
    register,
)
from cysinga._launch cimport (
    CS_FLOAT32,
    CS_FLOAT64,
    cs_ceil_div,
    cs_itemsize,
    cs_launch,
    cs_max,
    cs_min,
    cs_size,
    cs_view,
)

cdef enum:
    FORWARD, INPUT_GRADIENT, FILTER_GRADIENT
cdef enum:
    UNFOLDED = 1 << 16  # elements unfolded at a time, so that they stay in the cache
    MAX_PARTS = 16  # of the batch, each with its own sum for the filter gradient
    PARTS_ELEMENTS = 1 << 23


cdef struct Job:
    const cs_view* x
    const cs_view* w
    const cs_view* y
    const char* bias
    const int64_t* ints
    int direction
    int64_t groups, channels, filters  # the last two within one group
    int64_t depth  # of an unfolded row: window height * width * channels
    int64_t pixels, block, parts  # output pixels in the batch, and unfolded at a time
    char* unfolded  # [thread][block][depth]
    char* packed  # [part][filter][depth]


cdef int64_t lay_out(Job* job, const cs_launch* launch) noexcept nogil:
    cdef cs_arena arena = cs_arena(launch.workspace, 0)
    cdef const cs_view* views = launch.views
    cdef int64_t size = cs_itemsize(views.dtype)
    job.direction, job.ints, job.bias = <int><size_t>launch.table, launch.ints, NULL
    if job.direction == FORWARD:
        job.y, job.x, job.w, job.bias = &views[0], &views[1], &views[2], views[3].data
    elif job.direction == INPUT_GRADIENT:
        job.x, job.y, job.w = &views[0], &views[1], &views[2]
    else:
        job.w, job.x, job.y = &views[0], &views[1], &views[2]
    job.groups, job.channels = launch.ints[CS_GROUPS], job.w.shape[1]
    job.filters = job.w.shape[0] // job.groups
    job.depth = job.channels * job.w.shape[2] * job.w.shape[3]
    job.pixels = job.y.shape[0] * job.y.shape[2] * job.y.shape[3]
    job.block = cs_max(1, cs_min(job.pixels, cs_max(128, UNFOLDED // job.depth)))
    job.parts = 1
    if job.direction == FILTER_GRADIENT:
        job.parts = cs_min(cs_ceil_div(job.pixels, job.block), cs_ceil_div(MAX_PARTS, job.groups))
        job.parts = cs_max(1, cs_min(job.parts, PARTS_ELEMENTS // cs_size(job.w)))
    job.unfolded = <char*>cs_take(&arena, launch.threads * job.block * job.depth * size)
    job.packed = <char*>cs_take(&arena, job.parts * cs_size(job.w) * size)
    return arena.used


cdef void exchange_windows(
    const Job* job, floating* rows, int64_t group, int64_t first, int64_t count
) noexcept nogil:
    """Copy the windows of `count` output pixels into rows or, for x's gradient, add them back."""
    cdef const int64_t* strides = job.x.strides
    cdef int64_t width = job.y.shape[3], area = job.y.shape[2] * width, stride = strides[1]
    cdef int64_t channels = job.channels, pixel, top, left, r, s, h, w, c
    cdef floating* image
    cdef floating* x
    for pixel in range(first, first + count):
        image = <floating*>job.x.data + pixel // area * strides[0] + group * channels * stride
        top = pixel % area // width * job.ints[CS_STRIDE_H] - job.ints[CS_PAD_H]
        left = pixel % width * job.ints[CS_STRIDE_W] - job.ints[CS_PAD_W]
        for r in range(job.w.shape[2]):
            h = top + r * job.ints[CS_DILATION_H]
            for s in range(job.w.shape[3]):
                w = left + s * job.ints[CS_DILATION_W]
                if 0 <= h < job.x.shape[2] and 0 <= w < job.x.shape[3]:
                    x = image + h * strides[2] + w * strides[3]
                    if job.direction == INPUT_GRADIENT:
                        for c in range(channels):
                            x[c] += rows[c]
                    else:
                        for c in range(channels):
                            rows[c] = x[c * stride]
                elif job.direction != INPUT_GRADIENT:
                    for c in range(channels):
                        rows[c] = 0
                rows += channels


cdef void exchange_filters(const Job* job, floating* packed) noexcept nogil:
    """Put the filters in the order of the unfolded rows or, for their gradient, sum them back."""
    cdef const int64_t* strides = job.w.strides
    cdef int64_t k, r, s, c, part, size = cs_size(job.w)
    cdef floating* w
    for k in range(job.w.shape[0]):
        for r in range(job.w.shape[2]):
            for s in range(job.w.shape[3]):
                w = <floating*>job.w.data + k * strides[0] + r * strides[2] + s * strides[3]
                for c in range(job.channels):
                    if job.direction == FILTER_GRADIENT:
                        for part in range(1, job.parts):
                            packed[c] += packed[part * size + c]
                        w[c * strides[1]] = packed[c]
                    else:
                        packed[c] = w[c * strides[1]]
                packed += job.channels


cdef void run_task(const Job* job, floating* rows, int64_t task) noexcept nogil:
    """A task is one group of a block of pixels, of an image, or of a part of the batch."""
    cdef int64_t group = task % job.groups, index = task // job.groups, y_stride = job.w.shape[0]
    cdef int64_t depth = job.depth, filters = job.filters, first, end, count, pixel, k
    cdef floating* w = <floating*>job.packed + group * filters * depth
    cdef floating* y
    cdef const floating* bias = <const floating*>job.bias
    cdef floating one = 1, zero = 0
    if job.direction == FORWARD:
        first, end = index * job.block, cs_min((index + 1) * job.block, job.pixels)
    elif job.direction == INPUT_GRADIENT:
        count = job.pixels // job.y.shape[0]
        first, end = index * count, (index + 1) * count
    else:
        first, end = job.pixels * index // job.parts, job.pixels * (index + 1) // job.parts
        w += index * cs_size(job.w)
        memset(w, 0, filters * depth * sizeof(floating))
    while first < end:
        count = cs_min(job.block, end - first)
        y = <floating*>job.y.data + first * y_stride + group * filters
        if job.direction == INPUT_GRADIENT:
            gemm(count, depth, filters, one, y, Layout(y_stride, False), w, Layout(depth, False),
                 zero, rows, depth)
        exchange_windows(job, rows, group, first, count)
        if job.direction == FORWARD:
            for pixel in range(count):
                for k in range(filters):
                    y[pixel * y_stride + k] = 0 if bias == NULL else bias[group * filters + k]
            gemm(count, filters, depth, one, rows, Layout(depth, False), w, Layout(depth, True),
                 one, y, y_stride)
        elif job.direction == FILTER_GRADIENT:
            gemm(filters, depth, count, one, y, Layout(y_stride, True), rows, Layout(depth, False),
                 one, w, depth)
        first += count


cdef void convolve(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef int64_t start = thread * job.block * job.depth
    if job.w.dtype == CS_FLOAT32:
        run_task(job, <float*>job.unfolded + start, task)
    else:
        run_task(job, <double*>job.unfolded + start, task)


cdef void exchange_any_filters(const Job* job) noexcept nogil:
    if job.w.dtype == CS_FLOAT32:
        exchange_filters(job, <float*>job.packed)
    else:
        exchange_filters(job, <double*>job.packed)


cdef int64_t plan_im2col(const cs_launch* launch) noexcept nogil:
    cdef Job job
    return CS_DECLINE if launch.operands > 4 else lay_out(&job, launch)  # it has no epilogue


cdef void run_im2col(cs_launch* launch) noexcept nogil:
    cdef Job job
    lay_out(&job, launch)
    if job.direction == FILTER_GRADIENT:
        parallel(launch.threads, job.parts * job.groups, convolve, &job)
        exchange_any_filters(&job)
        return
    exchange_any_filters(&job)
    if job.direction == FORWARD:
        parallel(launch.threads, cs_ceil_div(job.pixels, job.block) * job.groups, convolve, &job)
    else:
        memset(job.x.data, 0, cs_size(job.x) * cs_itemsize(job.x.dtype))
        parallel(launch.threads, job.x.shape[0] * job.groups, convolve, &job)


dtypes, flags = (CS_FLOAT32, CS_FLOAT64), CS_CALLS_BLAS | CS_FLUSHES_DENORMALS
for name, direction in {
    b"conv2d": FORWARD,
    b"conv2d_input_gradient": INPUT_GRADIENT,
    b"conv2d_filter_gradient": FILTER_GRADIENT,
}.items():
    register(name, run_im2col, NULL, dtypes, plan_im2col, flags, direction)
