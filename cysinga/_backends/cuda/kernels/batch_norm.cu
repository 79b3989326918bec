/* Batch and group normalisation. Images are dense and channels-last, so they are rows of channels.
 *
 * Statistics, and the sums of a gradient, are [set][channel]. One set covers all the rows in batch
 * normalisation, and one sample's in group normalisation. `width` neighbouring channels are a
 * group, and have the same statistics. */
// nvrtc: --fmad=false
#include "slabs.cuh"
#include "thread_groups.cuh"

constexpr int SLAB_THREADS = 128;
constexpr int SLAB_RUNS = 8;

/* Of one set. Blocks go through the sets' slabs, and through the channels of each. */
struct Slabs {
    i64 rows;
    int channels;
    Divisor slabs, across;
};

/* Given `x` and `means`, the `values` are its gradient. RUN is WIDE, or 1. */
KERNEL(SLAB_THREADS)
sum_slabs(const Slabs job, T *parts, const Item *values, const Item *x, const T *means) {
    constexpr int COLUMNS = SLAB_RUNS * RUN;
    __shared__ Run<RUN> strands[2][STRANDS][SLAB_RUNS];
    i64 set = gridDim.x - 1 - blockIdx.x; /* the end is likeliest to be in the cache */
    int first = peel(set, job.across) * COLUMNS, slab = peel(set, job.slabs);
    int run = threadIdx.x % SLAB_RUNS, strand = threadIdx.x / SLAB_RUNS, c = first + run * RUN;
    int height = smaller<i64>(job.rows - (i64)slab * SLAB, SLAB), rows = height - strand * STRAND;
    i64 start = (set * job.rows + (i64)slab * SLAB) * job.channels, own = set * job.channels;
    Strand<RUN> sums = {};
    if (c < job.channels && rows > 0) {
        Stored<RUN, Item> seen[STRAND], inputs[STRAND] = {};
        UNROLLED_FOR (int n = 0; n < STRAND; n++) {
            i64 at = start + (i64)(strand * STRAND + (n < rows ? n : 0)) * job.channels + c;
            seen[n] = fetch<RUN>(values + at);
            if (x) inputs[n] = fetch<RUN>(x + at);
        }
        auto read_row = [&](i64 n) { return read<RUN>(values + start + n * job.channels + c); };
        Run<RUN> centres = x ? read<RUN>(means + own + c) : centres_of<RUN>(height, read_row);
        UNROLLED_FOR (int n = 0; n < STRAND; n++)
            if (n < rows) add_row(sums, x, widened(seen[n]), inputs[n], centres);
    }
    strands[0][strand][run] = sums.plain, strands[1][strand][run] = sums.weighted;
    __syncthreads();
    c = first + threadIdx.x;
    if (threadIdx.x >= COLUMNS || c >= job.channels) return;
    const T *plain = (const T *)strands + threadIdx.x;
    auto centre = centres_of<1>(
        height, [&](i64 n) { return read<1>(values + start + n * job.channels + c); });
    ((SlabSums *)parts)[(own + c) * job.slabs.value + slab] =
        add_strands(centre.at[0], plain, plain + STRANDS * COLUMNS, COLUMNS);
}

/* A thread group for each set's group of channels, whose terms are the slabs of them all. */
KERNEL(BLOCK_THREADS)
batch_statistics(const ThreadGroups groups, const Slabs job, const T *parts, const Item *x,
                 i64 width, double momentum, double eps, T *means, T *scales, T *running_mean,
                 T *running_var, const i64 *faults) {
    Member me = member_of(groups);
    const SlabSums *slabs = (const SlabSums *)parts + me.group * groups.terms;
    Total centre = slabs[0].centre, plain = 0, squares = 0;
    FOR_TERMS (term, me, groups) {
        SlabSums sums = slabs[term];
        i64 channel = me.group * groups.terms + term, first = (i64)peel(channel, job.slabs) * SLAB;
        int rows = smaller<i64>(job.rows - first, SLAB);
        Total weighted = sums.weighted;
        if (weighted == INFINITY) { /* squares overflow long before their root does */
            i64 c = channel % job.channels,
                at = (channel - c) * job.rows + first * job.channels + c;
            weighted = 0;
            _Pragma("unroll 1") for (int row = 0; row < rows; row++, at += job.channels) weighted +=
                ((Total)x[at] - sums.centre) * ((Total)x[at] - sums.centre);
        }
        Total shift = sums.centre - centre, shifted = sums.plain + rows * shift;
        plain += shifted, squares += weighted + shift * (sums.plain + shifted);
    }
    plain = group_reduce(groups, plain), squares = group_reduce(groups, squares);
    if (!me.leads) return;
    i64 first = me.group * width, c = first % job.channels;
    double count = job.rows * width, shift = plain / count, mean = centre + shift;
    double variance = larger(squares / count - shift * shift, 0.0);
    T scale = 1 / sqrt(variance + eps);
    for (i64 at = first; at < first + width; at++) means[at] = mean, scales[at] = scale;
    if (!running_mean || has_faulted(faults)) return;
    running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean;
    running_var[c] = (1 - momentum) * running_var[c] + momentum * (variance * count / (count - 1));
}

KERNEL(BLOCK_THREADS)
parameter_gradients(const ThreadGroups groups, const T *parts, T *dweight, T *dbias,
                    const T *scales) {
    Member me = member_of(groups);
    Total plain = 0, weighted = 0;
    FOR_TERMS (slab, me, groups) {
        SlabSums sums = ((const SlabSums *)parts)[me.group * groups.terms + slab];
        plain += sums.plain, weighted += sums.weighted;
    }
    plain = group_reduce(groups, plain), weighted = group_reduce(groups, weighted);
    if (me.leads) dweight[me.group] = weighted * scales[me.group], dbias[me.group] = plain;
}

/* The means of dweight and dbias over each group, with each channel's times its weight. */
KERNEL(BLOCK_THREADS)
pool_gradients(const ThreadGroups groups, i64 channels, T *by_variance, T *by_mean,
               const T *dweight, const T *dbias, const T *weight) {
    Member me = member_of(groups);
    i64 width = groups.terms, first = me.group * width;
    Total plain = 0, weighted = 0;
    FOR_TERMS (i, me, groups) {
        Total gain = weight ? weight[first % channels + i] : 1;
        plain += gain * dbias[first + i], weighted += gain * dweight[first + i];
    }
    plain = group_reduce(groups, plain) / width, weighted = group_reduce(groups, weighted) / width;
    FOR_TERMS (i, me, groups) by_variance[first + i] = weighted, by_mean[first + i] = plain;
}

/* A thread keeps to one run of a set's channels, and takes BATCH rows that lie `lanes` apart. */
struct Bands {
    i64 threads, rows; /* the second is of one set */
    Divisor runs, lanes, bands;
    bool is_pooled; /* whether dweight and dbias have been through pool_gradients */
    T per_row;
};

constexpr int BATCH = 4;

/* prepare(channel, its place among the statistics) gives the function that maps a row. That is
 * called once all the fetches are under way, as the output may be any image that is read. */
template <class Prepare, class Fetch>
DEVICE void map_rows(const Bands &job, Prepare prepare, Fetch fetch_at) {
    /* Backwards, as the cache holds the end of the input, and the next kernel wants the start. */
    i64 set = (i64)(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
    if (set >= job.threads) return;
    int channels = job.runs.value * RUN, c = peel(set, job.runs) * RUN, lane = peel(set, job.lanes);
    i64 row = (i64)peel(set, job.bands) * job.lanes.value * BATCH + lane;
    i64 start = (set * job.rows + row) * channels + c, stride = (i64)job.lanes.value * channels;
    decltype(fetch_at(0)) fetched[BATCH] = {};
    UNROLLED_FOR (int n = 0; n < BATCH; n++)
        if (row + n * job.lanes.value < job.rows) fetched[n] = fetch_at(start + n * stride);
    auto map = prepare(c, set * channels + c);
    UNROLLED_FOR (int n = 0; n < BATCH; n++)
        if (row + n * job.lanes.value < job.rows) map(start + n * stride, fetched[n]);
}

DEVICE Run<RUN> gain_of(Run<RUN> scale, const T *weight, int c) {
    if (!weight) return scale;
    Run<RUN> weights = read<RUN>(weight + c);
    UNROLLED_FOR (int e = 0; e < RUN; e++) scale.at[e] *= weights.at[e];
    return scale;
}

KERNEL(256)
normalize(const Bands job, Item *y, const Item *x, const T *means, const T *scales, const T *weight,
          const T *bias, const Item *addend, bool relu, const Item *mask) {
    struct Row {
        Stored<RUN, Item> x;
        EpilogueInputs<RUN> inputs;
    };
    Epilogue after = {addend, relu, mask};
    auto prepare = [&](int c, i64 own) {
        Run<RUN> mean = read<RUN>(means + own), gain = gain_of(read<RUN>(scales + own), weight, c);
        Run<RUN> shift = bias ? read<RUN>(bias + c) : Run<RUN>{};
        return [=](i64 at, const Row &row) {
            Run<RUN> result;
            UNROLLED_FOR (int e = 0; e < RUN; e++)
                result.at[e] = fma(row.x[e] - mean.at[e], gain.at[e], shift.at[e]);
            write(y + at, finished(result, after, row.inputs));
        };
    };
    map_rows(job, prepare, [&](i64 at) { return Row{fetch<RUN>(x + at), fetch<RUN>(after, at)}; });
}

/* Of an x whose own statistics these are. */
KERNEL(256)
input_gradient(const Bands job, Item *dx, const Item *x, const T *means, const T *scales,
               const T *weight, const Item *dy, const T *dweight, const T *dbias) {
    struct Row {
        Stored<RUN, Item> x, dy;
    };
    auto prepare = [&](int c, i64 own) {
        Run<RUN> mean = read<RUN>(means + own), scale = read<RUN>(scales + own);
        Run<RUN> slope = read<RUN>(dweight + own), shift = read<RUN>(dbias + own);
        Run<RUN> gain = gain_of(scale, weight, c);
        UNROLLED_FOR (int e = 0; e < RUN; e++) {
            T factor = -(job.is_pooled ? scale.at[e] : gain.at[e]) * job.per_row;
            slope.at[e] *= factor, shift.at[e] *= factor;
        }
        return [=](i64 at, const Row &row) {
            Run<RUN> result;
            UNROLLED_FOR (int e = 0; e < RUN; e++) {
                T unit = (row.x[e] - mean.at[e]) * scale.at[e];
                result.at[e] = fma(gain.at[e], row.dy[e], fma(unit, slope.at[e], shift.at[e]));
            }
            write(dx + at, result);
        };
    };
    map_rows(job, prepare, [&](i64 at) { return Row{fetch<RUN>(x + at), fetch<RUN>(dy + at)}; });
}
