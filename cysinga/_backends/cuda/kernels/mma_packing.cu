/* Filters for the tensor cores: from any layout to [phase][group][filter][tap][channel], rounded.
 */

constexpr int SPLITS = 0;
#include "mma.cuh"
#include "patches.cuh"

constexpr int SIDE = 16; /* a block takes a square of filters and channels, to use whole sectors */

struct Packing {
    int channels; /* of the weights. The job's may have been padded */
    i64 group_stride, filter_stride, channel_stride;
};

KERNEL(256, 4)
mma_pack_filters(const Convolution job, const Packing packing, Operand *__restrict__ packed,
                 const T *__restrict__ w) {
    Patches p = patches_of(job, blockIdx.z);
    u32 channels = job.channels.value;
    FOR_EACH (i, (i64)job.all_filters.value * ((channels + SIDE - 1) / SIDE) * SIDE) {
        i64 rest = i / SIDE;
        u32 place = peel(rest, job.all_filters), channel = rest * SIDE + i % SIDE;
        if (channel >= channels) continue;
        u32 group = quotient(place, job.filters), filter = place - group * job.filters.value;
        const T *from = w + group * packing.group_stride + filter * packing.filter_stride +
                        channel * packing.channel_stride + p.rows.filter_start +
                        p.columns.filter_start;
        Operand *to =
            packed + p.terms_before * job.all_filters.value + (i64)place * p.terms + channel;
        _Pragma("unroll 8") for (u32 tap = 0; tap < p.rows.tap_count * p.columns.tap_count; tap++) {
            u32 row = quotient(tap, p.columns.taps), column = tap - row * p.columns.tap_count;
            i64 at = row * p.rows.filter_stride + column * p.columns.filter_stride;
            T value = channel < packing.channels ? from[at] : 0;
            to[(i64)tap * channels] = IS_TF32 ? __uint_as_float(to_tf32(value)) : value;
        }
    }
}
