/* Convolution and its input gradient on tensor cores. A group's channels are whole chunks, and the
 * filters come from mma_packing.cu. */
#include "mma_tiles.cuh"
#include "convolution.cuh"

KERNEL(TILE_THREADS, RESIDENT)
mma_convolve(const Convolution job, const Tiling tiling, const Operand *x, const Operand *packed,
             Item *y, const T *bias, const Item *addend, bool relu, const Item *mask, T *sums,
             const Item *normalized, const T *means) {
    __shared__ Pixels pixels;
    Patches p = patches_of(job, blockIdx.z);
    Piece piece = piece_of(tiling, p.terms);
    if (piece.row >= p.pixels) return; /* this phase is smaller than the first */
    find_pixels(pixels, p, piece);

    u32 own = own_chunk<LINE>() * CHUNK, filters = job.filters.value - piece.column;
    x += group_start(job, piece.product);
    packed += p.terms_before * job.all_filters.value +
              (i64)(piece.product * job.filters.value + piece.column) * p.terms;
    auto copy_patches = [&](u8 *panel, u32 k) {
        Site term = term_site(p, k + own, piece.end);
        for_own_chunks<TILE_THREADS, ROWS, LINE>(panel, [&](u8 *to, u32 row) {
            Site pixel = pixels.sites[row];
            copy_async<THROUGH_L1>(to, element_at(x, pixel, term), is_inside(p, pixel, term));
        });
    };
    auto copy_filters = [&](u8 *panel, u32 k) {
        for_own_chunks<TILE_THREADS, COLUMNS, LINE>(panel, [&](u8 *to, u32 filter) {
            bool exists = (filter < filters) & (k + own < piece.end);
            copy_async<false>(to, packed + (filter * p.terms + k + own), exists);
        });
    };
    T *tile = multiply<false>(piece, copy_patches, copy_filters);
    Target to = {y, bias, {addend, relu, mask}, 0, 0, (SlabSums *)sums, 0, normalized, means};
    store_pixels(tile, p, piece, tiling, pixels, to);
}
