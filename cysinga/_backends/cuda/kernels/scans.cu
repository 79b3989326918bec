/* Running totals in T, and what is built like them. A long line is cut into chunks: one launch
 * totals each chunk, and the next goes through it again from the total of those before. */
#include "convert.cuh"

/* The tensors are (outer, length, inner). */
struct Scan {
    int out_dtype, dtype, is_product;
    i64 outer, length, inner, chunks, chunk_length;
    i64 out_stride[3], stride[3];
};

DEVICE T combine(const Scan &scan, T a, T b) {
    if constexpr (is_float<T>) return scan.is_product ? a * b : a + b;
    return scan.is_product ? (u64)a * (u64)b : (u64)a + (u64)b;
}

/* Without `out`, it fills `totals`, which is (outer, chunks, inner). */
KERNEL(128)
scan_chunks(const Scan scan, void *out, T *totals, const void *x) {
    FOR_EACH (i, scan.outer * scan.chunks * scan.inner) {
        i64 column = i % scan.inner, chunk = i / scan.inner % scan.chunks;
        i64 line = i / scan.inner / scan.chunks;
        i64 from = line * scan.stride[0] + column * scan.stride[2];
        i64 to = line * scan.out_stride[0] + column * scan.out_stride[2];
        T total = scan.is_product;
        if (out)
            for (i64 before = chunk; before; before--)
                total = combine(scan, total, totals[i - before * scan.inner]);
        i64 end = smaller((chunk + 1) * scan.chunk_length, scan.length);
        for (i64 place = chunk * scan.chunk_length; place < end; place++) {
            total = combine(scan, total, load<T>(x, scan.dtype, from + place * scan.stride[1]));
            if (out) store(out, scan.out_dtype, to + place * scan.out_stride[1], total);
        }
        if (!out) totals[i] = total;
    }
}

/* `counts` is the running count of the mask's true elements. */
KERNEL(256)
place_nonzero(i64 size, i64 wanted, i64 *positions, const i64 *counts) {
    FOR_EACH (i, size) {
        i64 before = i ? counts[i - 1] : 0;
        if (counts[i] != before && before < wanted) positions[before] = i;
    }
}

KERNEL(256)
iota(i64 size, i64 *out) {
    FOR_EACH (i, size) out[i] = i;
}
