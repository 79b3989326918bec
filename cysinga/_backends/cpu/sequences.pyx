"""Kernels whose results depend on order along an axis: counting, running totals and sorting."""

from cython cimport floating
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from cysinga._backends.cpu.runtime cimport parallel, register
from cysinga._backends.cpu.strided cimport TASK, TILE, Patch, cast, convert, packed_patch
from cysinga._launch cimport (
    CS_FLOAT32,
    CS_FLOAT64,
    CS_INT64,
    cs_ceil_div,
    cs_is_float,
    cs_itemsize,
    cs_launch,
    cs_max,
    cs_min,
    cs_view,
)

ctypedef fused total:
    int64_t
    double

cdef enum:
    INSERTION = 32  # the most elements to keep in order by insertion
    RADIX = 1024  # from here up, a radix sort beats merging


cdef void run_iota(cs_launch* launch) noexcept nogil:
    """0, 1, 2, ... into a contiguous int64 vector."""
    cdef int64_t* out = <int64_t*>launch.views[0].data
    cdef int64_t index
    for index in range(launch.views[0].shape[0]):
        out[index] = index


cdef void accumulate(
    total* values, total* running, int64_t rows, int64_t columns, bint product
) noexcept nogil:
    cdef int64_t row, column
    cdef total last = running[0]
    if columns == 1:  # keep the one total in a register
        for row in range(rows):
            last = values[row] = last * values[row] if product else last + values[row]
        running[0] = last
        return
    for _ in range(rows):
        for column in range(columns):
            last = running[column] * values[column] if product else running[column] + values[column]
            running[column] = values[column] = last
        values += columns


cdef void add_along(floating* out, const floating* x, int64_t count) noexcept nogil:
    cdef double total = 0, pair
    cdef int64_t index, paired = count - count % 2 if floating is float else 0
    # Adding two at a time halves the wait on the total. In double, that hardly moves a float.
    for index in range(0, paired, 2):
        pair = <double>x[index] + x[index + 1]
        out[index] = <floating>(total + x[index])
        total += pair
        out[index + 1] = <floating>total
    for index in range(paired, count):
        total += x[index]
        out[index] = <floating>total


cdef inline Patch lanes_of(const cs_view* view, int64_t outer, int64_t column) noexcept nogil:
    cdef int64_t size = cs_itemsize(view.dtype)
    return Patch(
        view.data + (outer * view.strides[0] + column * view.strides[2]) * size,
        view.strides[1] * size,
        view.strides[2] * size,
        view.dtype,
    )


cdef void scan_block(void* data, int64_t task, int thread) noexcept nogil:
    cdef cs_launch* launch = <cs_launch*>data
    cdef const int64_t* shape = launch.views[0].shape
    cdef int64_t blocks = cs_ceil_div(shape[2], TILE), column = task % blocks * TILE
    cdef int64_t columns = cs_min(TILE, shape[2] - column), done = 0, rows
    cdef int64_t values[TILE]
    cdef int64_t running[TILE]
    cdef int64_t product = launch.ints[0]
    cdef int dtype = CS_FLOAT64 if cs_is_float(launch.views[0].dtype) else CS_INT64
    cdef Patch out = lanes_of(&launch.views[0], task // blocks, column)
    cdef Patch x = lanes_of(&launch.views[1], task // blocks, column)
    cdef Patch buffer = packed_patch(values, dtype, columns)
    if not product and columns == 1 and x.dtype == out.dtype:
        if x.row_stride == out.row_stride == cs_itemsize(x.dtype):  # nothing to gather or convert
            if x.dtype == CS_FLOAT32:
                add_along(<float*>out.data, <const float*>x.data, shape[1])
                return
            if x.dtype == CS_FLOAT64:
                add_along(<double*>out.data, <const double*>x.data, shape[1])
                return
    convert(
        packed_patch(running, dtype, columns), Patch(<char*>&product, 0, 0, CS_INT64), 1, columns
    )
    while done < shape[1]:
        rows = cs_min(TILE // columns, shape[1] - done)
        convert(buffer, x, rows, columns)
        if dtype == CS_FLOAT64:
            accumulate(<double*>values, <double*>running, rows, columns, product)
        else:
            accumulate(<int64_t*>values, <int64_t*>running, rows, columns, product)
        convert(out, buffer, rows, columns)
        x.data += rows * x.row_stride
        out.data += rows * out.row_stride
        done += rows


cdef void run_scan(cs_launch* launch) noexcept nogil:
    """out <- x, both (outer, length, inner), in 64 bits. ints: 1 to multiply, 0 to add."""
    cdef const int64_t* shape = launch.views[0].shape
    cdef int threads = launch.threads if shape[0] * shape[1] * shape[2] > TASK else 1
    parallel(threads, shape[0] * cs_ceil_div(shape[2], TILE), scan_block, launch)


cdef struct Entry:
    uint64_t key
    int64_t index


cdef void read_keys(
    Entry* entries, const char* row, int dtype, int64_t count, bint descending
) noexcept nogil:
    """Keys that compare as unsigned integers the way the values do, with NaN the largest."""
    cdef uint64_t buffer[TILE]
    cdef uint64_t key, sign = <uint64_t>1 << 63, infinity = <uint64_t>0x7FF << 52
    cdef int64_t index
    cdef bint real = cs_is_float(dtype)
    for index in range(count):
        if index % TILE == 0:
            cast(
                <char*>buffer, CS_FLOAT64 if real else CS_INT64,
                row + index * cs_itemsize(dtype), dtype, cs_min(TILE, count - index),
            )
        key = buffer[index % TILE]
        if real and key & ~sign > infinity:
            key = ~sign
        elif real and key & sign:
            key = -(key & ~sign)
        key ^= sign
        entries[index] = Entry(~key if descending else key, index)


cdef void keep_smallest(Entry* entries, int64_t count, int64_t wanted) noexcept nogil:
    """Bring the `wanted` smallest to the front, in order."""
    cdef Entry entry
    cdef int64_t index, place
    for index in range(1, count):
        entry = entries[index]
        if index >= wanted and entry.key >= entries[wanted - 1].key:
            continue
        place = cs_min(index, wanted - 1)
        while place and entries[place - 1].key > entry.key:
            entries[place] = entries[place - 1]
            place -= 1
        entries[place] = entry


cdef void merge_sort(Entry* entries, Entry* spare, int64_t count) noexcept nogil:
    cdef int64_t half = count // 2, left = 0, right = half, place = 0
    cdef bint from_right
    if count <= INSERTION // 2:
        keep_smallest(entries, count, count)
        return
    merge_sort(entries, spare, half)
    merge_sort(entries + half, spare, count - half)
    memcpy(spare, entries, half * sizeof(Entry))
    while left < half and right < count:
        from_right = entries[right].key < spare[left].key
        entries[place] = (&entries[right] if from_right else &spare[left])[0]
        right += from_right
        left += not from_right
        place += 1
    memcpy(entries + place, spare + left, (half - left) * sizeof(Entry))


cdef Entry* radix_sort(Entry* entries, Entry* spare, int64_t count) noexcept nogil:
    """Returns whichever of the two buffers ends up with the result."""
    cdef int64_t starts[256]
    cdef uint64_t varying = 0
    cdef int64_t index, seen
    cdef int shift = 0, digit
    for index in range(count):
        varying |= entries[index].key ^ entries[0].key
    while shift < 64:
        if not varying >> shift & 1:
            shift += 1
            continue
        memset(starts, 0, sizeof(starts))
        for index in range(count):
            starts[entries[index].key >> shift & 255] += 1
        seen = 0
        for digit in range(256):
            starts[digit], seen = seen, seen + starts[digit]
        for index in range(count):
            digit = entries[index].key >> shift & 255
            spare[starts[digit]] = entries[index]
            starts[digit] += 1
        entries, spare = spare, entries
        shift += 8
    return entries


cdef inline int64_t rows_per_task(const cs_launch* launch) noexcept nogil:
    return cs_max(1, TASK // 8 // launch.views[1].shape[1])


cdef inline int64_t sorting_tasks(const cs_launch* launch) noexcept nogil:
    return cs_ceil_div(launch.views[1].shape[0], rows_per_task(launch))


cdef void sort_rows(void* data, int64_t task, int thread) noexcept nogil:
    cdef cs_launch* launch = <cs_launch*>data
    cdef const cs_view* x = &launch.views[1]
    cdef int64_t count = x.shape[1], wanted = launch.views[0].shape[1], row, index
    cdef int64_t first = task * rows_per_task(launch)
    cdef int64_t* out = <int64_t*>launch.views[0].data
    cdef Entry* entries = <Entry*>launch.workspace + thread * 2 * count
    cdef Entry* ordered
    for row in range(first, cs_min(first + rows_per_task(launch), x.shape[0])):
        read_keys(
            entries, x.data + row * count * cs_itemsize(x.dtype), x.dtype, count, launch.ints[0]
        )
        ordered = entries
        if wanted <= INSERTION:
            keep_smallest(entries, count, wanted)
        elif count < RADIX:
            merge_sort(entries, entries + count, count)
        else:
            ordered = radix_sort(entries, entries + count, count)
        for index in range(wanted):
            out[row * wanted + index] = ordered[index].index


cdef int64_t plan_argsort(const cs_launch* launch) noexcept nogil:
    cdef int64_t threads = cs_min(launch.threads, sorting_tasks(launch))
    return threads * 2 * launch.views[1].shape[1] * sizeof(Entry)


cdef void run_argsort(cs_launch* launch) noexcept nogil:
    """The first indices of a stable sort of each row: (rows, wanted) <- (rows, count), both
    contiguous. ints: whether it is descending."""
    parallel(launch.threads, sorting_tasks(launch), sort_rows, launch)


register(b"iota", run_iota, b"l")
register(b"scan", run_scan, b"*")
register(b"argsort", run_argsort, b"l*", None, plan_argsort)
