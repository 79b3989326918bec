"""Iterating over strided operands in tiles, and the strided copy, which also converts dtypes."""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from cysinga._backends.cpu.runtime cimport parallel, register, simd
from cysinga._launch cimport (
    CS_FLOAT64,
    CS_MAX_DIMS,
    cs_abs,
    cs_ceil_div,
    cs_itemsize,
    cs_launch,
    cs_max,
    cs_min,
    cs_view,
)
from cysinga._layout cimport memory_order


ctypedef fused item:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    # A copy between crossed operands is quickest in tall tiles. A tile that has to fit the buffers
    # is flat instead, so that the operands that are contiguous along it are read in long runs.
    TALL_COLUMNS = 32
    FLAT_COLUMNS = 128


cdef void merge_axes(
    Tiling* tiling, const cs_view* views, int operands, bint reorder
) noexcept nogil:
    """Broadcast the views to the first one's shape, in as few axes as possible but at least two.

    With `reorder` the axes follow the first view's memory order; without, they keep their own.
    """
    cdef int order[CS_MAX_DIMS]
    cdef int64_t strides[MAX_TILED]
    cdef int64_t length
    cdef int place, axis, own_axis, operand, ndim = 0
    cdef const cs_view* view
    cdef bint merges
    if reorder:
        memory_order(views, order)
    tiling.views, tiling.operands, tiling.crossed = views, operands, False
    for operand in range(operands):
        view = &views[operand]
        tiling.data[operand] = view.data
        if view.data == NULL:
            tiling.data[operand] = (
                <char*>&view.real if view.dtype == CS_FLOAT64 else <char*>&view.integer
            )
    for place in range(views.ndim):
        axis = order[place] if reorder else place
        length = views.shape[axis]
        if length == 1:
            continue
        merges = ndim > 0
        for operand in range(operands):
            view = &views[operand]
            own_axis = axis - (views.ndim - view.ndim)
            strides[operand] = 0
            if own_axis >= 0 and view.shape[own_axis] != 1:
                strides[operand] = view.strides[own_axis] * cs_itemsize(view.dtype)
            merges = merges and tiling.strides[operand][ndim - 1] == strides[operand] * length
        if merges:
            tiling.shape[ndim - 1] *= length
        else:
            tiling.shape[ndim] = length
            ndim += 1
        for operand in range(operands):
            tiling.strides[operand][ndim - 1] = strides[operand]
    while ndim < 2:
        tiling.shape[ndim] = 1
        for operand in range(operands):
            tiling.strides[operand][ndim] = 0
        swap_axes(tiling, 0, ndim)
        ndim += 1
    tiling.ndim = ndim
    if reorder:
        face_crossed_operand(tiling)


cdef void swap_axes(Tiling* tiling, int a, int b) noexcept nogil:
    cdef int operand
    cdef int64_t* strides
    tiling.shape[a], tiling.shape[b] = tiling.shape[b], tiling.shape[a]
    for operand in range(tiling.operands):
        strides = tiling.strides[operand]
        strides[a], strides[b] = strides[b], strides[a]


cdef void face_crossed_operand(Tiling* tiling) noexcept nogil:
    """If an operand's shortest stride is not the last axis, make it the rows of the tiles."""
    cdef int operand, axis, shortest, last = tiling.ndim - 1
    cdef const int64_t* strides
    for operand in range(1, tiling.operands):
        strides, shortest = tiling.strides[operand], last
        for axis in range(last):
            if 0 < cs_abs(strides[axis]) < cs_abs(strides[shortest]):
                shortest = axis
        if shortest != last:
            swap_axes(tiling, shortest, last - 1)
            tiling.crossed = True
            return


cdef void cut_tiles(Tiling* tiling, int64_t tile_size) noexcept nogil:
    cdef int64_t rows = tiling.shape[tiling.ndim - 2], columns = tiling.shape[tiling.ndim - 1]
    cdef int64_t width
    cdef int axis
    tiling.tile_columns = cs_min(columns, tile_size)
    if tiling.crossed:
        width = TALL_COLUMNS if tile_size > TILE else FLAT_COLUMNS
        tiling.tile_columns = cs_min(columns, cs_max(width, tile_size // rows))
    tiling.tile_rows = cs_min(rows, tile_size // tiling.tile_columns)
    tiling.tiles = cs_ceil_div(rows, tiling.tile_rows) * cs_ceil_div(columns, tiling.tile_columns)
    for axis in range(tiling.ndim - 2):
        tiling.tiles *= tiling.shape[axis]
    tiling.tiles_per_task = cs_ceil_div(TASK, tiling.tile_rows * tiling.tile_columns)
    tiling.tasks = cs_ceil_div(tiling.tiles, tiling.tiles_per_task)


cdef void find_tile(const Tiling* tiling, int64_t index, Tile* tile) noexcept nogil:
    cdef int axis, operand, last = tiling.ndim - 1
    cdef int64_t length, count, start
    tile.rows, tile.columns = tiling.tile_rows, tiling.tile_columns
    for operand in range(tiling.operands):
        tile.data[operand] = tiling.data[operand]
    for axis in range(last, -1, -1):
        if index == 0:
            break
        length = tile.columns if axis == last else tile.rows if axis == last - 1 else 1
        count = cs_ceil_div(tiling.shape[axis], length)
        start = index % count * length
        index //= count
        if axis == last:
            tile.columns = cs_min(length, tiling.shape[axis] - start)
        elif axis == last - 1:
            tile.rows = cs_min(length, tiling.shape[axis] - start)
        for operand in range(tiling.operands):
            tile.data[operand] += start * tiling.strides[operand][axis]


cdef inline void gather_row(item* to, const item* x, int64_t stride, int64_t count) noexcept nogil:
    cdef int64_t place
    for _ in range(count // 4):
        to[0], to[1], to[2], to[3] = x[0], x[stride], x[2 * stride], x[3 * stride]
        to += 4
        x += 4 * stride
    for place in range(count % 4):
        to[place] = x[place * stride]


cdef void move_items(
    item* to, Patch to_patch, Patch patch, int64_t rows, int64_t columns
) noexcept nogil:
    cdef int64_t size = sizeof(item), column
    cdef int64_t to_row = to_patch.row_stride // size, to_column = to_patch.column_stride // size
    cdef int64_t from_row = patch.row_stride // size, from_column = patch.column_stride // size
    cdef const item* source = <const item*>patch.data
    cdef item value
    if columns < 8 and rows > columns:
        rows, columns = columns, rows
        to_row, to_column, from_row, from_column = to_column, to_row, from_column, from_row
    if size == 4 and to_column == 1 and from_row == 1 and from_column > 1 and rows >= 4:
        simd().transpose(to, to_row, source, from_column, rows, columns)
        return
    for _ in range(rows):
        if to_column == 1 and from_column == 1:
            memcpy(to, source, columns * size)
        elif to_column == 1 and from_column == 0:
            value = source[0]
            for column in range(columns):
                to[column] = value
        elif to_column == 1:
            gather_row(to, source, from_column, columns)
        else:
            for column in range(columns):
                to[column * to_column] = source[column * from_column]
        to += to_row
        source += from_row


cdef void move(Patch to, Patch source, int64_t rows, int64_t columns) noexcept nogil:
    cdef int64_t size = cs_itemsize(to.dtype)
    if size == 1:
        move_items(<uint8_t*>to.data, to, source, rows, columns)
    elif size == 2:
        move_items(<uint16_t*>to.data, to, source, rows, columns)
    elif size == 4:
        move_items(<uint32_t*>to.data, to, source, rows, columns)
    else:
        move_items(<uint64_t*>to.data, to, source, rows, columns)


cdef void cast(char* to, int to_dtype, const void* source, int dtype, int64_t count) noexcept nogil:
    cdef char* operands[2]
    operands[0], operands[1] = to, <char*>source
    simd().casts[to_dtype][dtype](count, operands)


cdef void convert(Patch to, Patch source, int64_t rows, int64_t columns) noexcept nogil:
    """Copy a patch. If the dtypes differ, it has at most TILE elements."""
    cdef int64_t gathered[TILE]
    cdef int64_t converted[TILE]
    cdef Patch packed
    if to.dtype == source.dtype:
        move(to, source, rows, columns)
        return
    if source.row_stride == 0 and source.column_stride == 0:
        cast(<char*>converted, to.dtype, source.data, source.dtype, 1)
        move(to, Patch(<char*>converted, 0, 0, to.dtype), rows, columns)
        return
    if not is_packed(source, rows, columns):
        packed = packed_patch(gathered, source.dtype, columns)
        move(packed, source, rows, columns)
        source = packed
    packed = to if is_packed(to, rows, columns) else packed_patch(converted, to.dtype, columns)
    cast(packed.data, to.dtype, source.data, source.dtype, rows * columns)
    if packed.data != to.data:
        move(to, packed, rows, columns)


cdef void copy_tiles(void* data, int64_t task, int thread) noexcept nogil:
    cdef Tiling* tiling = <Tiling*>data
    cdef Tile tile
    cdef int64_t index, first = task * tiling.tiles_per_task
    for index in range(first, cs_min(first + tiling.tiles_per_task, tiling.tiles)):
        find_tile(tiling, index, &tile)
        convert(patch_of(tiling, &tile, 0), patch_of(tiling, &tile, 1), tile.rows, tile.columns)


cdef void run_copy(cs_launch* launch) noexcept nogil:
    """to <- source, broadcast and converted."""
    cdef Tiling tiling
    merge_axes(&tiling, launch.views, 2, True)
    if launch.views[0].dtype != launch.views[1].dtype:
        cut_tiles(&tiling, TILE)
    else:
        cut_tiles(&tiling, 4 * TILE if tiling.crossed else TASK)
    parallel(launch.threads, tiling.tasks, copy_tiles, &tiling)


cdef void run_concatenate(cs_launch* launch) noexcept nogil:
    """out <- the parts, converted. ints: the axis."""
    cdef cs_launch copy
    cdef cs_view* place = &copy.views[0]
    cdef int part, axis = <int>launch.ints[0]
    copy.threads, place[0] = launch.threads, launch.views[0]
    for part in range(1, launch.operands):
        copy.views[1] = launch.views[part]
        place.shape[axis] = copy.views[1].shape[axis]
        if place.shape[axis]:
            run_copy(&copy)
        place.data += place.shape[axis] * place.strides[axis] * cs_itemsize(place.dtype)


register(b"copy", run_copy, b"*")
register(b"concatenate", run_concatenate, b"*")
