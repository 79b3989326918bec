from libc.stdint cimport int64_t

from cysinga._launch cimport CS_MAX_DIMS, cs_itemsize, cs_view

cdef enum:
    MAX_TILED = 7
    TILE = 1024  # elements; a tile of each operand fits in the L1 cache
    TASK = 32768  # elements worth handing to another thread


# Several operands of one broadcast shape, cut into tiles over the last two of `ndim` merged axes.
cdef struct Tiling:
    const cs_view* views
    int operands, ndim
    char* data[MAX_TILED]
    int64_t shape[CS_MAX_DIMS]
    int64_t strides[MAX_TILED][CS_MAX_DIMS]  # in bytes
    int64_t tile_rows, tile_columns, tiles, tiles_per_task, tasks
    bint crossed  # some operand is transposed relative to the first one


cdef struct Tile:
    int64_t rows, columns
    char* data[MAX_TILED]


# Elements of one dtype at data + row * row_stride + column * column_stride, in bytes.
cdef struct Patch:
    char* data
    int64_t row_stride, column_stride
    int dtype


cdef void merge_axes(
    Tiling* tiling, const cs_view* views, int operands, bint reorder
) noexcept nogil
cdef void cut_tiles(Tiling* tiling, int64_t tile_size) noexcept nogil
cdef void find_tile(const Tiling* tiling, int64_t index, Tile* tile) noexcept nogil
cdef void convert(Patch to, Patch source, int64_t rows, int64_t columns) noexcept nogil
cdef void cast(char* to, int to_dtype, const void* source, int dtype, int64_t count) noexcept nogil


cdef inline Patch patch_of(const Tiling* tiling, const Tile* tile, int operand) noexcept nogil:
    cdef const int64_t* strides = &tiling.strides[operand][tiling.ndim - 2]
    return Patch(tile.data[operand], strides[0], strides[1], tiling.views[operand].dtype)


cdef inline Patch packed_patch(void* data, int dtype, int64_t columns) noexcept nogil:
    return Patch(<char*>data, columns * cs_itemsize(dtype), cs_itemsize(dtype), dtype)


cdef inline bint is_packed(Patch patch, int64_t rows, int64_t columns) noexcept nogil:
    cdef int64_t size = cs_itemsize(patch.dtype)
    return (columns == 1 or patch.column_stride == size) and (
        rows == 1 or patch.row_stride == columns * size
    )
