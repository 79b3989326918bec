/* Packing filters, and convolutions whose groups are too narrow to fill a tile, depthwise above
 * all. Neighbouring threads take neighbouring filters, whichever groups those are in. */
#include "runs.cuh"

#define Operand Item
#include "patches.cuh"
#include "thread_groups.cuh"

constexpr int SECTOR = 8; /* the floats that memory moves at once */

struct Packing {
    Divisor pitch; /* the filters of a group, with their padding */
    int sectors;   /* in a line of all the groups */
    i64 group_stride, filter_stride, channel_stride;
};

/* From any layout to [phase][tap][channel][group][filter]. A warp reads along the taps and writes
 * along the filters, so that both use most of each sector. */
KERNEL(256)
pack_filters(const Convolution job, const Packing packing, T *__restrict__ packed,
             const T *__restrict__ w) {
    Patches p = patches_of(job, blockIdx.z);
    u32 line = job.groups * packing.pitch.value;
    FOR_EACH (i, (i64)p.terms * packing.sectors * SECTOR) {
        i64 rest = i / SECTOR;
        int column = peel(rest, p.columns.taps), row = peel(rest, p.rows.taps);
        int channel = peel(rest, job.channels);
        u32 place = rest * SECTOR + i % SECTOR, group = quotient(place, packing.pitch);
        u32 filter = place - group * packing.pitch.value;
        if (place >= line) continue;
        i64 from = group * packing.group_stride + filter * packing.filter_stride +
                   channel * packing.channel_stride + p.rows.filter_start +
                   row * p.rows.filter_stride + p.columns.filter_start +
                   column * p.columns.filter_stride;
        i64 term = p.terms_before + (row * p.columns.tap_count + column) * job.channels.value;
        packed[(term + channel) * line + place] = filter < job.filters.value ? w[from] : 0;
    }
}

template <int N>
DEVICE void convolve_runs(const Convolution &job, const Item *__restrict__ x,
                          const T *__restrict__ packed, Item *y, const T *bias,
                          const Epilogue &after) {
    Patches p = patches_of(job, blockIdx.z);
    i64 line = job.all_filters.value;
    int channels = N > 1 ? 1 : job.channels.value;
    Site next = site_of_tap(p, 0, 1, 0);
    FOR_EACH (i, p.pixels * line / N) {
        i64 pixel = i * N;
        int filter = peel(pixel, job.all_filters);
        Site site = pixel_site(p, pixel, p.pixels);
        const Item *from = x + group_start(job, quotient(filter, job.filters));
        const T *weights = packed + p.terms_before * line + filter;
        Run<N> sum = {};
        for (int row = 0; row < p.rows.tap_count; row++)
            for (int channel = 0; channel < channels; channel++) {
                Site term = site_of_tap(p, row, 0, channel);
                const T *weight = weights + (row * p.columns.tap_count * channels + channel) * line;
                _Pragma("unroll 4") for (int column = 0; column < p.columns.tap_count; column++) {
                    Run<N> seen = gather<N>(p, from, site, term), factor = read<N>(weight);
                    UNROLLED_FOR (int e = 0; e < N; e++) sum.at[e] += seen.at[e] * factor.at[e];
                    term.offset += next.offset, term.w += next.w, weight += channels * line;
                }
            }
        if (bias) add_to(sum, read<N>(bias + filter));
        i64 at = output_place(p, pixel) + filter;
        write(y + at, finished(sum, after, at));
    }
}

/* Here `in_runs` says that it is depthwise too, so that a run of filters sees a run of channels. */
KERNEL(256)
convolve_directly(const Convolution job, const Item *__restrict__ x, const T *__restrict__ packed,
                  Item *y, const T *bias, const Item *addend, bool relu, const Item *mask) {
    if (job.in_runs && fit_packs(x, y, bias, addend, mask))
        convolve_runs<WIDE>(job, x, packed, y, bias, {addend, relu, mask});
    else
        convolve_runs<1>(job, x, packed, y, bias, {addend, relu, mask});
}

constexpr int GROUP_TERMS = 9;
constexpr int SHORT_PIXELS = 64; /* pixels that are added in T: most GPUs are slow in double */

/* A thread group sums over the pixels, for some terms of one filter. A part is
 * [term][group][filter]. */
KERNEL(BLOCK_THREADS)
correlate_directly(const ThreadGroups groups, const Convolution job, const Item *__restrict__ x,
                   const Item *__restrict__ dy, T *parts) {
    Patches p = patches_of(job, 0);
    Member me = member_of(groups);
    i64 batch = me.group, line = job.all_filters.value;
    int filter = peel(batch, job.all_filters);
    u32 first = batch * GROUP_TERMS;
    x += group_start(job, quotient(filter, job.filters));
    Site terms[GROUP_TERMS];
    UNROLLED_FOR (int n = 0; n < GROUP_TERMS; n++) terms[n] = term_site(p, first + n, p.terms);
    Total totals[GROUP_TERMS] = {};
    for (u32 pixel = me.first; pixel < me.end;) {
        T sums[GROUP_TERMS] = {};
        for (int count = 0; count < SHORT_PIXELS && pixel < me.end; count++, pixel += groups.size) {
            Site site = pixel_site(p, pixel, p.pixels);
            T gradient = dy[pixel * line + filter];
            UNROLLED_FOR (int n = 0; n < GROUP_TERMS; n++)
                sums[n] += gather<1>(p, x, site, terms[n]).at[0] * gradient;
        }
        UNROLLED_FOR (int n = 0; n < GROUP_TERMS; n++) totals[n] += sums[n];
    }
    parts += ((i64)blockIdx.y * p.terms + first) * line + filter;
    UNROLLED_FOR (int n = 0; n < GROUP_TERMS; n++) {
        Total total = group_reduce(groups, totals[n]);
        if (me.leads && first + n < p.terms) parts[n * line] = total;
    }
}
