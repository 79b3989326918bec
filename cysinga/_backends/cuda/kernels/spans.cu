/* Many unrelated copies in one launch: blockIdx.y picks one. Addresses count from `base`. */

constexpr int MOST_SPANS = 128;

struct Spans {
    i64 target[MOST_SPANS], source[MOST_SPANS], bytes[MOST_SPANS];
};

KERNEL(256)
copy_spans(const Spans spans, u8 *base) {
    u8 *target = base + spans.target[blockIdx.y];
    const u8 *source = base + spans.source[blockIdx.y];
    i64 bytes = spans.bytes[blockIdx.y];
    i64 packs = fits_pack(target) && fits_pack(source) ? bytes / 16 : 0;
    FOR_EACH(i, packs)((Pack<u32> *)target)[i] = ((const Pack<u32> *)source)[i];
    FOR_EACH(i, bytes - 16 * packs) target[16 * packs + i] = source[16 * packs + i];
}
