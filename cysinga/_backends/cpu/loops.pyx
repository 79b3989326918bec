"""The driver of the elementwise table.

A row's loops only know adjacent elements of one dtype. Any operand that is strided, broadcast or of
another dtype passes through a small buffer, a tile at a time.
"""

from libc.stdint cimport int64_t

from cysinga._backends.cpu.runtime cimport (
    CS_DECLINE,
    cs_block,
    cs_block_data,
    cs_blockwise,
    cs_is_local,
    cs_loop,
    cs_row,
    cs_rows,
    parallel,
    register,
    simd,
)
from cysinga._backends.cpu.strided cimport (
    MAX_TILED,
    TASK,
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
from cysinga._launch cimport CS_BOOL, CS_MAX_INTS, cs_itemsize, cs_launch, cs_min, cs_size, cs_view
from cysinga._layout cimport is_contiguous

cdef enum:
    LONG_ROW = 128  # from here up, calling the loop once a row beats gathering rows
    REFILLED = 128  # copies of a value that changes with each row
    CHAINED = 256  # elements that go through a chain together, so that its values stay in L1


cdef struct Job:
    Tiling tiling
    const cs_view* views
    cs_loop loop
    const int64_t* chain  # the launch's ints, if there is no single loop
    int dtypes[MAX_TILED]  # those that the loop reads and writes
    int64_t piece  # for run_long_rows: the elements of one call


cdef inline void run_loop(
    const Job* job, int64_t count, char** operands, int inputs
) noexcept nogil:
    if job.loop != NULL:
        job.loop(count, operands)
    else:
        follow_chain(job.chain, count, operands, inputs)


cdef void run_long_rows(void* data, int64_t task, int thread) noexcept nogil:
    """Each operand is read in place, or has one value along a row."""
    cdef Job* job = <Job*>data
    cdef Tiling* tiling = &job.tiling
    cdef int64_t buffers[MAX_TILED][TILE]
    cdef char* operands[MAX_TILED]
    cdef char* buffered[MAX_TILED]  # where the value in each buffer came from
    cdef Tile tile
    cdef int64_t index, done, stride, first = task * tiling.tiles_per_task
    cdef int operand, last = tiling.ndim - 1
    for operand in range(tiling.operands):
        buffered[operand] = NULL
    for index in range(first, cs_min(first + tiling.tiles_per_task, tiling.tiles)):
        find_tile(tiling, index, &tile)
        for _ in range(tile.rows):
            for operand in range(tiling.operands):
                if tiling.strides[operand][last] == 0 and buffered[operand] != tile.data[operand]:
                    buffered[operand] = tile.data[operand]
                    operands[operand] = <char*>buffers[operand]
                    convert(
                        packed_patch(operands[operand], job.dtypes[operand], job.piece),
                        Patch(tile.data[operand], 0, 0, job.views[operand].dtype), 1, job.piece,
                    )
            done = 0
            while done < tile.columns:
                for operand in range(tiling.operands):
                    if stride := tiling.strides[operand][last]:
                        operands[operand] = tile.data[operand] + done * stride
                run_loop(job, cs_min(job.piece, tile.columns - done), operands, tiling.operands - 1)
                done += job.piece
            for operand in range(tiling.operands):
                tile.data[operand] += tiling.strides[operand][last - 1]


cdef int64_t long_row_piece(const Job* job) noexcept nogil:
    """How many elements `run_long_rows` should take at once, or 0 if it cannot be used."""
    cdef const Tiling* tiling = &job.tiling
    cdef int operand, last = tiling.ndim - 1
    cdef int64_t stride, piece = cs_min(tiling.shape[last], 4 * TILE)
    if piece < LONG_ROW:
        return 0
    for operand in range(tiling.operands):
        stride = tiling.strides[operand][last]
        if stride == 0 and operand:
            piece = cs_min(piece, REFILLED if tiling.strides[operand][last - 1] else TILE)
        elif (
            job.views[operand].dtype != job.dtypes[operand]
            or stride != cs_itemsize(job.dtypes[operand])
        ):
            return 0
    return piece


cdef bint run_at_once(const Job* job, int count) noexcept nogil:
    """Small operands that already have the same layout are not worth cutting into tiles."""
    cdef char* operands[MAX_TILED]
    cdef const cs_view* view
    cdef int64_t size = cs_size(job.views)
    cdef int operand
    if size > TASK:
        return False
    for operand in range(count):
        view = &job.views[operand]
        if view.data == NULL or view.dtype != job.dtypes[operand] or cs_size(view) != size:
            return False
        if not is_contiguous(view):
            return False
        operands[operand] = view.data
    run_loop(job, size, operands, count - 1)
    return True


cdef void run_tiles(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef Tiling* tiling = &job.tiling
    cdef int64_t buffers[MAX_TILED][TILE]
    cdef char* operands[MAX_TILED]
    cdef Tile tile, previous
    cdef Patch patch, buffer
    cdef int64_t index, first = task * tiling.tiles_per_task
    cdef int operand
    previous.rows = previous.columns = 0
    for index in range(first, cs_min(first + tiling.tiles_per_task, tiling.tiles)):
        find_tile(tiling, index, &tile)
        for operand in range(tiling.operands - 1, -1, -1):
            patch = patch_of(tiling, &tile, operand)
            if patch.dtype == job.dtypes[operand] and is_packed(patch, tile.rows, tile.columns):
                operands[operand] = patch.data
                continue
            buffer = packed_patch(buffers[operand], job.dtypes[operand], tile.columns)
            operands[operand] = buffer.data
            if operand and not is_same_patch(&tile, &previous, operand):
                convert(buffer, patch, tile.rows, tile.columns)
        run_loop(job, tile.rows * tile.columns, operands, tiling.operands - 1)
        if operands[0] != patch.data:  # the output came last
            convert(patch, buffer, tile.rows, tile.columns)
        previous = tile


cdef void follow_chain(
    const int64_t* ints, int64_t count, char** operands, int inputs
) noexcept nogil:
    """ints: the dtype, the number of rows, and for each row its index in the table followed, from
    bit 16, by a byte for each value that it reads: 1 + its number among the inputs and results."""
    cdef int64_t results[CS_MAX_INTS][CHAINED]
    cdef char* values[MAX_TILED + CS_MAX_INTS]
    cdef char* arguments[MAX_TILED]
    cdef const cs_row* table = simd().rows
    cdef int64_t done = 0, reads, rows = ints[1]
    cdef int value, row
    while done < count:
        for value in range(inputs + 1):
            values[value] = operands[value] + done * cs_itemsize(ints[0])
        for row in range(rows):
            values[1 + inputs + row] = <char*>results[row]
            arguments[0] = <char*>results[row] if row < rows - 1 else values[0]
            reads, value = ints[2 + row] >> 16, 1
            while reads:
                arguments[value] = values[reads & 255]
                reads, value = reads >> 8, value + 1
            table[ints[2 + row] & 0xFFFF].loops[ints[0]](cs_min(CHAINED, count - done), arguments)
        done += CHAINED


cdef inline bint is_same_patch(const Tile* a, const Tile* b, int operand) noexcept nogil:
    return a.rows == b.rows and a.columns == b.columns and a.data[operand] == b.data[operand]


cdef inline void choose_loop(Job* job, const cs_launch* launch) noexcept nogil:
    cdef const cs_row* row = <const cs_row*>launch.table
    cdef int operand, dtype = <int>launch.ints[0]
    job.views, job.chain = launch.views, launch.ints
    job.loop = NULL if row == NULL else row.loops[dtype]
    for operand in range(launch.operands):
        job.dtypes[operand] = CS_BOOL if operand == 0 and row and row.gives_bool else dtype


cdef void run_tiling(Job* job, int threads) noexcept nogil:
    cdef Tiling* tiling = &job.tiling
    cdef int64_t columns = tiling.shape[tiling.ndim - 1]
    job.piece = long_row_piece(job)
    if job.piece:
        cut_tiles(tiling, TASK)
        parallel(threads, tiling.tasks, run_long_rows, job)
    else:
        cut_tiles(tiling, columns if LONG_ROW <= columns < TILE and not tiling.crossed else TILE)
        parallel(threads, tiling.tasks, run_tiles, job)


cdef void run_row(cs_launch* launch) noexcept nogil:
    """ints: the dtype to compute in. The inputs are broadcast to the output's shape."""
    cdef Job job
    choose_loop(&job, launch)
    if not run_at_once(&job, launch.operands):
        merge_axes(&job.tiling, launch.views, launch.operands, True)
        run_tiling(&job, launch.threads)


cdef cs_rows rows_of(const cs_launch* launch) noexcept nogil:
    cdef Tiling tiling
    cdef int64_t size = cs_itemsize(launch.views[0].dtype)
    merge_axes(&tiling, launch.views, launch.operands, True)
    if tiling.ndim > 2 or tiling.crossed or tiling.strides[0][1] != size:
        return cs_rows(0, 0, 0)
    if tiling.shape[0] == 1:
        return cs_rows(1, tiling.shape[1], 0)
    return cs_rows(tiling.strides[0][0] == tiling.shape[1] * size, tiling.shape[0], tiling.shape[1])


cdef void run_block(const cs_launch* launch, const cs_block* block) noexcept nogil:
    cdef Job job
    cdef Tiling* tiling = &job.tiling
    cdef int operand
    choose_loop(&job, launch)
    merge_axes(tiling, launch.views, launch.operands, True)
    cdef int axis = tiling.shape[0] == 1  # the one that blocks cut
    cdef int64_t width = 1 if axis else tiling.shape[1]
    tiling.shape[axis] = block.count // width
    for operand in range(launch.operands):
        if cs_is_local(block, operand):
            tiling.data[operand] = <char*>cs_block_data(launch, block, operand)
        else:
            tiling.data[operand] += block.first // width * tiling.strides[operand][axis]
    run_tiling(&job, 1)


cdef int64_t plan_row(const cs_launch* launch) noexcept nogil:
    cdef const cs_row* row = <const cs_row*>launch.table
    return CS_DECLINE if row != NULL and row.loops[launch.ints[0]] == NULL else 0


cdef cs_blockwise in_blocks
in_blocks.rows, in_blocks.run = rows_of, run_block
register(b"chain", run_row, b"*", None, plan_row, 0, 0, &in_blocks)
