from libc.stdint cimport int64_t

from cysinga._launch cimport CS_MAX_DIMS, cs_itemsize, cs_view

cdef enum:
    MAX_WALKED = 7
    TILE = 1024  # elements; a tile of each operand fits in the L1 cache
    TASK = 32768  # elements worth handing to another thread


# Several operands of one broadcast shape, cut into tiles over the last two of `ndim` merged axes.
cdef struct Tiling:
    int operands, ndim
    char* data[MAX_WALKED]
    int64_t shape[CS_MAX_DIMS]
    int64_t steps[MAX_WALKED][CS_MAX_DIMS]  # in bytes
    int64_t tile_rows, tile_columns, tiles, tiles_per_task, tasks
    bint crossed  # some operand lies across the first one


cdef struct Tile:
    int64_t rows, columns
    char* data[MAX_WALKED]


# Elements of one dtype at data + row * row_step + column * column_step, in bytes.
cdef struct Patch:
    char* data
    int64_t row_step, column_step
    int dtype


cdef void merge_axes(
    Tiling* tiling, const cs_view* views, int operands, bint reorder
) noexcept nogil
cdef void cut_tiles(Tiling* tiling, int64_t tile_size) noexcept nogil
cdef void find_tile(const Tiling* tiling, int64_t index, Tile* tile) noexcept nogil
cdef void convert(Patch to, Patch source, int64_t rows, int64_t columns) noexcept nogil
cdef void cast(char* to, int to_dtype, const void* source, int dtype, int64_t count) noexcept nogil


cdef inline Patch patch_of(
    const Tiling* tiling, const Tile* tile, int operand, int dtype
) noexcept nogil:
    cdef const int64_t* steps = &tiling.steps[operand][tiling.ndim - 2]
    return Patch(tile.data[operand], steps[0], steps[1], dtype)


cdef inline Patch packed_patch(void* data, int dtype, int64_t columns) noexcept nogil:
    return Patch(<char*>data, columns * cs_itemsize(dtype), cs_itemsize(dtype), dtype)


cdef inline bint is_packed(Patch patch, int64_t rows, int64_t columns) noexcept nogil:
    cdef int64_t size = cs_itemsize(patch.dtype)
    return (columns == 1 or patch.column_step == size) and (
        rows == 1 or patch.row_step == columns * size
    )
