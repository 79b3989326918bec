"""The driver of the elementwise table.

A row's loops only know adjacent elements of one dtype. Any operand that is strided, broadcast or of
another dtype passes through a small buffer, a tile at a time.
"""

from libc.stdint cimport int64_t

from cysinga._cpu.runtime cimport cs_loop, cs_row, parallel, register_row_driver
from cysinga._cpu.strided cimport (
    MAX_WALKED,
    TILE,
    Patch,
    Tile,
    Tiling,
    convert,
    cut_tiles,
    find_tile,
    is_packed,
    merge_axes,
    packed_patch,
    patch_of,
)
from cysinga._launch cimport CS_BOOL, cs_launch, cs_min, cs_view

cdef enum:
    LONG_ROW = 128  # from here up, calling the loop once a row beats gathering rows


cdef struct Job:
    Tiling tiling
    const cs_view* views
    cs_loop loop
    int dtypes[MAX_WALKED]  # those that the loop reads and writes


cdef void run_tiles(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Tiling* tiling = &job.tiling
    cdef int64_t buffers[MAX_WALKED][TILE]
    cdef char* operands[MAX_WALKED]
    cdef Tile tile, previous
    cdef Patch patch
    cdef int64_t index, first = task * tiling.tiles_per_task
    cdef int operand
    previous.rows = previous.columns = 0
    for index in range(first, cs_min(first + tiling.tiles_per_task, tiling.tiles)):
        find_tile(tiling, index, &tile)
        for operand in range(tiling.operands - 1, -1, -1):
            patch = patch_of(tiling, &tile, operand, job.views[operand].dtype)
            if patch.dtype == job.dtypes[operand] and is_packed(patch, tile.rows, tile.columns):
                operands[operand] = patch.data
                continue
            operands[operand] = <char*>buffers[operand]
            if operand and not is_same_patch(&tile, &previous, operand):
                convert(
                    packed_patch(operands[operand], job.dtypes[operand], tile.columns),
                    patch,
                    tile.rows,
                    tile.columns,
                )
        job.loop(tile.rows * tile.columns, operands)
        if operands[0] != patch.data:
            convert(
                patch,
                packed_patch(operands[0], job.dtypes[0], tile.columns),
                tile.rows,
                tile.columns,
            )
        previous = tile


cdef inline bint is_same_patch(const Tile* a, const Tile* b, int operand) noexcept nogil:
    return a.rows == b.rows and a.columns == b.columns and a.data[operand] == b.data[operand]


cdef void run_row(cs_launch* launch) noexcept nogil:
    """ints: the dtype to compute in. The inputs are broadcast to the output's shape."""
    cdef const cs_row* row = <const cs_row*>launch.table
    cdef Job job
    cdef Tiling* tiling = &job.tiling
    cdef int operand, dtype = <int>launch.ints[0]
    cdef int64_t columns
    job.views, job.loop = launch.views, row.loops[dtype]
    for operand in range(launch.operands):
        job.dtypes[operand] = CS_BOOL if operand == 0 and row.gives_bool else dtype
    merge_axes(tiling, launch.views, launch.operands, True)
    columns = tiling.shape[tiling.ndim - 1]
    cut_tiles(tiling, columns if LONG_ROW <= columns < TILE and not tiling.crossed else TILE)
    parallel(launch.threads, tiling.tasks, run_tiles, &job)


register_row_driver(run_row)
