"""The driver of the reductions.

The output has the input's number of axes, with length 1 along those reduced. Long reductions are
cut into parts by their shape alone, and the parts are combined in order, so the threads cannot
change a bit of the result.
"""

from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t

from cysinga._backends.cpu.runtime cimport (
    CS_FIND,
    CS_MAX,
    CS_MIN,
    CS_PROD,
    CS_SUM,
    CS_SUM_ABS,
    CS_SUM_SQUARES,
    cs_reducer,
    cs_total,
    parallel,
    register,
    simd,
)
from cysinga._backends.cpu.strided cimport TASK, TILE, Patch, convert, packed_patch
from cysinga._launch cimport (
    CS_ABSENT,
    CS_BOOL,
    CS_FLOAT64,
    CS_INT64,
    CS_MAX_DIMS,
    CS_UINT8,
    cs_abs,
    cs_ceil_div,
    cs_compute_dtype,
    cs_is_float,
    cs_itemsize,
    cs_launch,
    cs_max,
    cs_min,
    cs_view,
)
from cysinga._layout cimport memory_order

cdef enum:
    OUT, X, CENTRE, OPERANDS
cdef enum:
    SHORT = 16  # a run that is not worth a call of its own
    FOLDED = 128  # narrow rows are taken several at a time, up to this width
    GATHERED_COLUMNS = 128
    ENOUGH_TASKS = 64
    MAX_PARTS = 4096


cdef struct Axes:
    int ndim
    int64_t size
    int64_t shape[CS_MAX_DIMS]
    int64_t strides[OPERANDS][CS_MAX_DIMS]  # in bytes


cdef struct Job:
    Axes kept, reduced
    const cs_view* views
    const cs_reducer* reducer
    int kind, dtype  # the dtype is the one that the reducer reads
    bint real, by_columns
    double scale
    int64_t width, blocks_per_row, blocks, blocks_per_task  # a block is `width` adjacent results
    int64_t parts, part_length
    cs_total* partial  # [part][block][width], if there are several parts


cdef void add_axis(Axes* axes, int64_t length, const int64_t* strides) noexcept nogil:
    cdef int operand
    cdef bint merges = axes.ndim > 0
    for operand in range(OPERANDS):
        merges = merges and axes.strides[operand][axes.ndim - 1] == strides[operand] * length
    if not merges:
        axes.shape[axes.ndim] = 1
        axes.ndim += 1
    axes.shape[axes.ndim - 1] *= length
    axes.size *= length
    for operand in range(OPERANDS):
        axes.strides[operand][axes.ndim - 1] = strides[operand]


cdef inline int64_t offset_of(const Axes* axes, int operand, int64_t index) noexcept nogil:
    cdef int64_t offset = 0
    cdef int axis
    for axis in range(axes.ndim - 1, 0, -1):
        offset += index % axes.shape[axis] * axes.strides[operand][axis]
        index //= axes.shape[axis]
    return offset + index * axes.strides[operand][0]


cdef inline int64_t inner_stride(const Axes* axes, int operand) noexcept nogil:
    return axes.strides[operand][axes.ndim - 1]


cdef inline int64_t inner_length(const Axes* axes) noexcept nogil:
    return axes.shape[axes.ndim - 1]


cdef void split_axes(Job* job) noexcept nogil:
    cdef const cs_view* x = &job.views[X]
    cdef const cs_view* view
    cdef int order[CS_MAX_DIMS]
    cdef int64_t strides[OPERANDS]
    cdef int place, axis, operand
    job.kept.ndim = job.reduced.ndim = 0
    job.kept.size = job.reduced.size = 1
    memory_order(x, order)
    for place in range(x.ndim):
        axis = order[place]
        for operand in range(OPERANDS):
            view = &job.views[operand]
            strides[operand] = 0
            if view.ndim != CS_ABSENT and view.shape[axis] != 1:
                strides[operand] = view.strides[axis] * cs_itemsize(view.dtype)
        if x.shape[axis] != 1:
            axes = &job.reduced if job.views[OUT].shape[axis] == 1 else &job.kept
            add_axis(axes, x.shape[axis], strides)
    for operand in range(OPERANDS):
        strides[operand] = 0
    if job.kept.ndim == 0:
        add_axis(&job.kept, 1, strides)
    if job.reduced.ndim == 0:
        add_axis(&job.reduced, 1, strides)


cdef void lay_out(Job* job, const cs_launch* launch) noexcept nogil:
    cdef int dtype = launch.views[X].dtype
    job.views, job.kind, job.scale = launch.views, <int><size_t>launch.table, launch.reals[0]
    job.dtype = CS_UINT8 if dtype == CS_BOOL else cs_compute_dtype(dtype)
    if not cs_is_float(dtype) and cs_is_float(launch.views[OUT].dtype):
        job.dtype = CS_FLOAT64
    elif simd().reducers[job.dtype] == NULL:
        job.dtype = CS_FLOAT64 if cs_is_float(dtype) else CS_INT64
    job.real = cs_is_float(job.dtype) and job.kind != CS_FIND
    job.reducer = &simd().reducers[job.dtype][job.kind]
    split_axes(job)

    cdef int64_t kept_stride = cs_abs(inner_stride(&job.kept, X))
    cdef bint across = 0 < kept_stride < cs_abs(inner_stride(&job.reduced, X))
    job.by_columns = inner_length(&job.kept) > 1 and (inner_length(&job.reduced) < SHORT or across)
    job.width = cs_min(inner_length(&job.kept), TILE)
    if not job.by_columns:
        job.width = cs_min(job.width, cs_max(1, TASK // cs_max(job.reduced.size, 1)))
    elif not is_readable(job, &job.kept):
        job.width = cs_min(job.width, GATHERED_COLUMNS)
    job.blocks_per_row = cs_ceil_div(inner_length(&job.kept), job.width)
    job.blocks = job.kept.size // inner_length(&job.kept) * job.blocks_per_row

    cdef int64_t work = cs_max(job.width * job.reduced.size, 1)
    job.parts = 1
    if job.blocks < ENOUGH_TASKS:
        job.parts = cs_max(1, cs_min(work // (2 * TASK), MAX_PARTS // job.blocks))
        job.parts = cs_min(job.parts, cs_max(1, job.reduced.size // 256))
    job.part_length = cs_ceil_div(job.reduced.size, job.parts)
    job.blocks_per_task = cs_ceil_div(TASK, work)
    job.partial = <cs_total*>launch.workspace


cdef inline bint is_readable(const Job* job, const Axes* axes) noexcept nogil:
    """Whether the reducer can read along these axes without a gather."""
    cdef int dtype = job.views[X].dtype
    if dtype == CS_BOOL and job.kind in (CS_MIN, CS_MAX):
        dtype = CS_UINT8  # any byte but 0 is true, which matters to a sum but not to these
    return dtype == job.dtype and inner_stride(axes, X) == cs_itemsize(job.dtype)


cdef void start_totals(const Job* job, cs_total* totals, int64_t count) noexcept nogil:
    cdef cs_total start
    cdef int64_t index
    if job.kind == CS_MIN or job.kind == CS_MAX or job.kind == CS_FIND:
        if job.real:
            start.real = -INFINITY if job.kind == CS_MAX else INFINITY
        else:
            start.integer = INT64_MIN if job.kind == CS_MAX else INT64_MAX
    elif job.real:
        start.real = job.kind == CS_PROD
    else:
        start.integer = job.kind == CS_PROD
    for index in range(count):
        totals[index] = start


cdef void combine(
    const Job* job, cs_total* totals, const cs_total* more, int64_t rows, int64_t stride,
    int64_t width
) noexcept nogil:
    cdef int kind = job.kind
    kind = CS_MIN if kind == CS_FIND else CS_SUM if kind in (CS_SUM_ABS, CS_SUM_SQUARES) else kind
    simd().reducers[CS_FLOAT64 if job.real else CS_INT64][kind].columns(
        totals, more, rows, stride, width, NULL, 0
    )


cdef void reduce_run(
    const Job* job, cs_total* totals, Patch run, int64_t length, int64_t width, char* centres,
    int64_t first
) noexcept nogil:
    """Take in `length` rows of `width` columns, one column for each total."""
    cdef int64_t buffer[TILE]
    cdef int64_t size = cs_itemsize(job.dtype), done = 0, count, column
    cdef char* data
    if not job.by_columns:
        for column in range(width):
            data = run.data + column * run.column_stride
            if is_readable(job, &job.reduced):
                job.reducer.row(&totals[column], data, length, centres + column * size, first)
                continue
            done = 0
            while done < length:
                count = cs_min(TILE, length - done)
                convert(
                    packed_patch(buffer, job.dtype, count),
                    Patch(data + done * run.row_stride, 0, run.row_stride, run.dtype), 1, count,
                )
                job.reducer.row(
                    &totals[column], buffer, count, centres + column * size, first + done
                )
                done += count
    elif is_readable(job, &job.kept):
        if run.row_stride == width * size and 2 * width <= FOLDED and job.kind != CS_FIND:
            done = reduce_folded(job, totals, run.data, length, width, centres)
        job.reducer.columns(
            totals, run.data + done * run.row_stride, length - done, run.row_stride // size, width,
            centres, first,
        )
    else:
        while done < length:
            count = cs_min(TILE // width, length - done)
            convert(packed_patch(buffer, job.dtype, width), run, count, width)
            job.reducer.columns(totals, buffer, count, width, width, centres, first + done)
            run.data += count * run.row_stride
            done += count


cdef int64_t reduce_folded(
    const Job* job, cs_total* totals, char* data, int64_t rows, int64_t width, char* centres
) noexcept nogil:
    """Fill the vectors by treating several narrow rows as one. Returns the rows taken."""
    cdef cs_total wide[FOLDED]
    cdef int64_t wide_centres[FOLDED]
    cdef int64_t fold = FOLDED // width
    if fold >= 8:
        fold -= fold % 8
    if rows < 8 * fold:
        return 0
    start_totals(job, wide, fold * width)
    convert(
        packed_patch(wide_centres, job.dtype, width),
        Patch(centres, 0, cs_itemsize(job.dtype), job.dtype), fold, width,
    )
    job.reducer.columns(wide, data, rows // fold, fold * width, fold * width, wide_centres, 0)
    combine(job, totals, wide, fold, width, width)
    return rows - rows % fold


cdef inline Patch kept_patch(const Job* job, int operand, int64_t start) noexcept nogil:
    cdef const cs_view* view = &job.views[operand]
    return Patch(
        view.data + offset_of(&job.kept, operand, start),
        0,
        inner_stride(&job.kept, operand),
        view.dtype,
    )


cdef inline int64_t find_block(const Job* job, int64_t block, int64_t* start) noexcept nogil:
    """Sets the index of the block's first result, and returns its width."""
    cdef int64_t column = block % job.blocks_per_row * job.width
    start[0] = block // job.blocks_per_row * inner_length(&job.kept) + column
    return cs_min(job.width, inner_length(&job.kept) - column)


cdef void reduce_block(
    const Job* job, int64_t block, int64_t part, cs_total* totals
) noexcept nogil:
    cdef int64_t centres[TILE]
    cdef int64_t zero = 0, start, length, width = find_block(job, block, &start)
    cdef int64_t position = part * job.part_length
    cdef int64_t end = cs_min(position + job.part_length, job.reduced.size)
    cdef Patch run = kept_patch(job, X, start), centre = Patch(<char*>&zero, 0, 0, job.dtype)
    cdef char* origin = run.data
    if job.views[CENTRE].ndim != CS_ABSENT:
        centre = kept_patch(job, CENTRE, start)
    convert(packed_patch(centres, job.dtype, width), centre, 1, width)
    start_totals(job, totals, width)
    run.row_stride = inner_stride(&job.reduced, X)
    while position < end:
        length = inner_length(&job.reduced)
        length = cs_min(length - position % length, end - position)
        run.data = origin + offset_of(&job.reduced, X, position)
        reduce_run(job, totals, run, length, width, <char*>centres, position)
        position += length


cdef void store_block(const Job* job, int64_t block, cs_total* totals) noexcept nogil:
    cdef int64_t index, start, width = find_block(job, block, &start)
    if job.real and job.scale != 1:
        for index in range(width):
            totals[index].real /= job.scale
    convert(
        kept_patch(job, OUT, start),
        packed_patch(totals, CS_FLOAT64 if job.real else CS_INT64, width), 1, width,
    )


cdef void reduce_whole_blocks(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef cs_total totals[TILE]
    cdef int64_t block, first = task * job.blocks_per_task
    for block in range(first, cs_min(first + job.blocks_per_task, job.blocks)):
        reduce_block(job, block, 0, totals)
        store_block(job, block, totals)


cdef void reduce_part(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef cs_total totals[TILE]  # on the stack, since neighbouring parts share cache lines
    cdef int64_t index, start, width = find_block(job, task % job.blocks, &start)
    reduce_block(job, task % job.blocks, task // job.blocks, totals)
    for index in range(width):
        job.partial[task * job.width + index] = totals[index]


cdef int64_t plan_reduction(const cs_launch* launch) noexcept nogil:
    cdef Job job
    lay_out(&job, launch)
    return 0 if job.parts == 1 else job.parts * job.blocks * job.width * sizeof(cs_total)


cdef void run_reduction(cs_launch* launch) noexcept nogil:
    """out <- x, centre (or None). reals: what to divide a float result by."""
    cdef Job job
    cdef int64_t block, start, size
    cdef cs_total* totals
    lay_out(&job, launch)
    if job.parts == 1:
        parallel(
            launch.threads, cs_ceil_div(job.blocks, job.blocks_per_task), reduce_whole_blocks, &job
        )
        return
    parallel(launch.threads, job.parts * job.blocks, reduce_part, &job)
    size = job.blocks * job.width  # of a part
    for block in range(job.blocks):
        totals = job.partial + block * job.width
        combine(&job, totals, totals + size, job.parts - 1, size, find_block(&job, block, &start))
        store_block(&job, block, totals)


for name, kind in {
    b"sum": CS_SUM,
    b"prod": CS_PROD,
    b"min": CS_MIN,
    b"max": CS_MAX,
    b"sum_abs": CS_SUM_ABS,
    b"sum_squares": CS_SUM_SQUARES,
    b"find": CS_FIND,
}.items():
    register(name, run_reduction, b"*", None, plan_reduction, 0, kind)
