/* Many unrelated copies in one launch. Each block takes a slice of one of them. */
#include "slices.cuh"

constexpr int MOST_SPANS = 128;

struct Spans {
    Address addresses[MOST_SPANS][2]; /* the target and the source */
    i64 bytes[MOST_SPANS];
    u32 ends[MOST_SPANS];
};

KERNEL(SLICE_THREADS)
copy_spans(int count, const Spans spans) {
    auto [span, first] = slice_of(spans.ends, count);
    u8 *target = (u8 *)pointer_at(spans.addresses[span][0]) + first;
    const u8 *source = (const u8 *)pointer_at(spans.addresses[span][1]) + first;
    int bytes = smaller<i64>(spans.bytes[span] - first, SLICE_BYTES);
    int packs = fits_pack(target) && fits_pack(source) ? bytes / 16 : 0;
    for (int i = threadIdx.x; i < packs; i += SLICE_THREADS)
        ((Pack<u32> *)target)[i] = ((const Pack<u32> *)source)[i];
    for (int i = 16 * packs + threadIdx.x; i < bytes; i += SLICE_THREADS) target[i] = source[i];
}
