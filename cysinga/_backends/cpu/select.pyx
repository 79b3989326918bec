"""Kernels that reach elements through a tensor of offsets: the work behind fancy indexing."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t
from libc.string cimport memcpy

from cysinga._backends.cpu.runtime cimport parallel, register
from cysinga._backends.cpu.strided cimport TASK, Tile, Tiling, cut_tiles, find_tile, merge_axes
from cysinga._launch cimport (
    CS_FLOAT32,
    CS_FLOAT64,
    CS_INT32,
    CS_INT64,
    cs_itemsize,
    cs_launch,
    cs_min,
    cs_size,
    cs_view,
)

from cysinga._dtypes import TABLE

ctypedef fused item:
    uint8_t
    uint16_t
    int32_t
    int64_t
    float
    double

cdef enum:
    TAKE, PUT, PUT_ADD, PUT_PROD, PUT_MAX, PUT_MIN, PUT_ADD_FLOAT32
cdef enum:
    DENSE, OFFSETS, PICKED
cdef enum:
    LEAST_SLICE = 1024  # elements, so that threads seldom write to one cache line


cdef struct Job:
    Tiling tiling
    int action


cdef struct Slices:
    cs_view views[3]
    int action, axis, threads
    int64_t count


cdef void run_offsets(cs_launch* launch) noexcept nogil:
    """offsets <- indices, both contiguous int64. ints: the axis's length and stride.

    Faults on an index out of range.
    """
    cdef int64_t* offsets = <int64_t*>launch.views[0].data
    cdef const int64_t* indices = <const int64_t*>launch.views[1].data
    cdef int64_t length = launch.ints[0], stride = launch.ints[1], place, index
    for place in range(cs_size(&launch.views[0])):
        index = indices[place]
        if not -length <= index < length:
            launch.faulted, launch.fault_value = True, index
            return
        offsets[place] = (index + length if index < 0 else index) * stride


cdef void run_nonzero(cs_launch* launch) noexcept nogil:
    """positions <- mask, both contiguous. There is one position for each true element."""
    cdef int64_t* positions = <int64_t*>launch.views[0].data
    cdef const uint8_t* mask = <const uint8_t*>launch.views[1].data
    cdef int64_t place, found = 0, wanted = cs_size(&launch.views[0])
    for place in range(cs_size(&launch.views[1])):
        if found == wanted:
            return
        positions[found] = place
        found += mask[place] != 0
    for place in range(found, wanted):  # only if another thread has changed the mask
        positions[place] = 0


cdef inline item combined(item old, item new, int action) noexcept nogil:
    if action == PUT_PROD:
        return old * new
    cdef bint wins = new > old if action == PUT_MAX else new < old
    if item is float or item is double:
        wins |= new != new
    return new if wins else old


cdef void move_row(
    item* dense, const int64_t* offsets, item* picked, const int64_t* strides, int64_t count,
    int action
) noexcept nogil:
    cdef int64_t size = sizeof(item), column, place
    cdef int64_t dense_stride = strides[DENSE] // size, picked_stride = strides[PICKED] // size
    cdef int64_t offset_stride = strides[OFFSETS] // 8
    if offset_stride == 0 and dense_stride == 1 and picked_stride == 1:
        picked += offsets[0]
        if action == TAKE:
            memcpy(dense, picked, count * size)
        elif action == PUT:
            memcpy(picked, dense, count * size)
        elif action == PUT_ADD:
            for column in range(count):
                picked[column] += dense[column]
        else:
            for column in range(count):
                picked[column] = combined(picked[column], dense[column], action)
        return
    if action == TAKE and offset_stride == 1 and dense_stride == 1 and picked_stride == 0:
        for column in range(count):
            dense[column] = picked[offsets[column]]
        return
    for column in range(count):
        place = column * picked_stride + offsets[column * offset_stride]
        if action == TAKE:
            dense[column * dense_stride] = picked[place]
        elif action == PUT:
            picked[place] = dense[column * dense_stride]
        elif action == PUT_ADD:
            picked[place] += dense[column * dense_stride]
        else:
            picked[place] = combined(picked[place], dense[column * dense_stride], action)


cdef void add_row(
    const float* dense, const int64_t* offsets, double* picked, const int64_t* strides,
    int64_t count
) noexcept nogil:
    cdef int64_t dense_stride = strides[DENSE] // 4, picked_stride = strides[PICKED] // 8, column
    cdef int64_t offset_stride = strides[OFFSETS] // 8
    if offset_stride == 0 and dense_stride == 1 and picked_stride == 1:
        picked += offsets[0]
        for column in range(count):
            picked[column] += dense[column]
        return
    for column in range(count):
        picked[column * picked_stride + offsets[column * offset_stride]] += dense[0]
        dense += dense_stride


cdef void move_tiles(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Tiling* tiling = &job.tiling
    cdef Tile tile
    cdef int64_t strides[3]
    cdef int64_t index, first = task * tiling.tiles_per_task
    cdef int operand, action = job.action, dtype = tiling.views.dtype
    cdef int64_t size = cs_itemsize(dtype), count
    cdef char* dense
    cdef char* picked
    cdef const int64_t* offsets
    for operand in range(3):
        strides[operand] = tiling.strides[operand][tiling.ndim - 1]
    for index in range(first, cs_min(first + tiling.tiles_per_task, tiling.tiles)):
        find_tile(tiling, index, &tile)
        for _ in range(tile.rows):
            dense, picked, count = tile.data[DENSE], tile.data[PICKED], tile.columns
            offsets = <const int64_t*>tile.data[OFFSETS]
            # Only floats need more than the size: moves copy bits, and integers wrap.
            if action == PUT_ADD_FLOAT32:
                add_row(<float*>dense, offsets, <double*>picked, strides, count)
            elif dtype == CS_FLOAT32:
                move_row(<float*>dense, offsets, <float*>picked, strides, count, action)
            elif dtype == CS_FLOAT64:
                move_row(<double*>dense, offsets, <double*>picked, strides, count, action)
            elif size == 4:
                move_row(<int32_t*>dense, offsets, <int32_t*>picked, strides, count, action)
            elif size == 8:
                move_row(<int64_t*>dense, offsets, <int64_t*>picked, strides, count, action)
            elif size == 2:
                move_row(<uint16_t*>dense, offsets, <uint16_t*>picked, strides, count, action)
            else:
                move_row(<uint8_t*>dense, offsets, <uint8_t*>picked, strides, count, action)
            for operand in range(3):
                tile.data[operand] += tiling.strides[operand][tiling.ndim - 2]


cdef void move_slice(void* data, int64_t task, int thread) noexcept nogil:
    cdef const Slices* slices = <const Slices*>data
    cdef Job job
    cdef cs_view views[3]
    cdef int operand, axis = slices.axis
    cdef int64_t length = slices.views[DENSE].shape[axis] if slices.count > 1 else 1, index, size
    cdef int64_t start = length * task // slices.count, stop = length * (task + 1) // slices.count
    for operand in range(3):
        views[operand] = slices.views[operand]
        # The offsets broadcast, so they may lack the axis.
        index = axis + views[operand].ndim - slices.views[DENSE].ndim
        if slices.count > 1 and index >= 0 and views[operand].shape[index] > 1:
            size = cs_itemsize(views[operand].dtype)
            views[operand].data += start * views[operand].strides[index] * size
            views[operand].shape[index] = stop - start
    job.action = slices.action
    merge_axes(&job.tiling, views, 3, False)
    cut_tiles(&job.tiling, TASK)
    parallel(slices.threads, job.tiling.tasks, move_tiles, &job)


cdef void run_selection(cs_launch* launch) noexcept nogil:
    """Pair dense[p] with the element offsets[p] beyond picked[p].

    take: dense <- picked, offsets. put, put_add and the like: picked <- dense, offsets.
    ints: picked's strides, one for each axis of dense, and 0 along the indexed ones.
    """
    cdef Slices slices
    cdef cs_view* views = slices.views
    cdef int axis, action = <int><size_t>launch.table, dense = action != TAKE, picked = not dense
    cdef int64_t size = cs_size(&launch.views[dense]), length, count
    if size == 0:
        return
    views[DENSE] = views[PICKED] = launch.views[dense]
    views[OFFSETS] = launch.views[2]
    views[PICKED].data, views[PICKED].dtype = launch.views[picked].data, launch.views[picked].dtype
    slices.action, slices.axis, slices.count = action, 0, 1
    slices.threads = launch.threads if action == TAKE else 1
    for axis in range(views[DENSE].ndim):
        views[PICKED].strides[axis] = launch.ints[axis]
        # Offsets may repeat, so writes go in index order. Along another axis they cannot meet.
        length = views[DENSE].shape[axis]
        count = cs_min(length * launch.ints[axis] // LEAST_SLICE, size // TASK)
        count = cs_min(count, cs_min(length, launch.threads))
        if action != TAKE and count > slices.count:
            slices.axis, slices.count = axis, count
    if slices.count == 1:
        move_slice(&slices, 0, 0)
    else:
        parallel(launch.threads, slices.count, move_slice, &slices)


# A sum is made in the elements' own dtype.
summable = [code for code, row in enumerate(TABLE) if row.compute == row.name != "bool"]
register(b"offsets", run_offsets, b"ll")
register(b"nonzero", run_nonzero, b"lb")
register(b"take", run_selection, b"TTl", None, NULL, 0, TAKE)
register(b"put", run_selection, b"TTl", None, NULL, 0, PUT)
register(b"put_add", run_selection, b"TTl", summable, NULL, 0, PUT_ADD)
register(b"put_add_float32", run_selection, b"dfl", None, NULL, 0, PUT_ADD_FLOAT32)
ordered = CS_INT32, CS_INT64, CS_FLOAT32, CS_FLOAT64
for name, action in (b"put_prod", PUT_PROD), (b"put_max", PUT_MAX), (b"put_min", PUT_MIN):
    register(name, run_selection, b"TTl", ordered, NULL, 0, action)
