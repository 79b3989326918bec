/* Batch and group normalisation. Images are dense and channels-last, so they are rows of channels.
 *
 * Statistics, and the sums of a gradient, are [set][channel]. One set covers all the rows in batch
 * normalisation, and one sample's in group normalisation. `width` neighbouring channels are a
 * group, and have the same statistics. */
// nvrtc: --fmad=false
#include "runs.cuh"
#include "thread_groups.cuh"

/* A thread group for each set's channel. With d = x - centre, a part holds the sums of d and d * d
 * or, given dy, those of dy and dy * d. Parts are [part][2][set][channel]. Without `means`, the
 * centre is the group's first value: in double, that is near enough to keep the squares from
 * cancelling.
 */
KERNEL(BLOCK_THREADS)
sum_channels(const ThreadGroups groups, i64 channels, i64 width, Total *parts,
             const T *__restrict__ x, const T *__restrict__ means, const T *__restrict__ dy) {
    Member me = member_of(groups);
    i64 c = me.group % channels, start = (me.group - c) * groups.terms + c;
    Total centre = means ? means[me.group] : x[start - c % width], plain = 0, weighted = 0;
    FOR_TERMS(row, me, groups) {
        i64 at = start + row * channels;
        Total d = x[at] - centre, factor = dy ? dy[at] : d;
        plain += factor, weighted += factor * d;
    }
    plain = group_reduce(groups, plain), weighted = group_reduce(groups, weighted);
    parts += 2 * blockIdx.y * groups.count + me.group;
    if (me.leads) parts[0] = plain, parts[groups.count] = weighted;
}

struct Sums {
    Total plain, weighted;
};

/* A thread group for each set's group of channels, whose terms are the parts of them all. */
DEVICE Sums add_parts(const ThreadGroups &groups, const Member &me, i64 width, const Total *parts) {
    Total plain = 0, weighted = 0;
    FOR_TERMS(term, me, groups) {
        i64 at = (term / width * 2 * groups.count + me.group) * width + term % width;
        plain += parts[at], weighted += parts[at + groups.count * width];
    }
    return {group_reduce(groups, plain), group_reduce(groups, weighted)};
}

KERNEL(BLOCK_THREADS)
batch_statistics(const ThreadGroups groups, const Total *parts, const T *x, i64 rows, i64 channels,
                 i64 width, double momentum, double eps, T *means, T *scales, T *running_mean,
                 T *running_var, const i64 *faults) {
    Member me = member_of(groups);
    Sums sums = add_parts(groups, me, width, parts);
    if (!me.leads) return;
    i64 first = me.group * width, c = first % channels;
    double count = rows * width, shift = sums.plain / count;
    double mean = x[(first - c) * rows + c] + shift;
    double variance = larger(sums.weighted / count - shift * shift, 0.0);
    T scale = 1 / sqrt(variance + eps);
    for (i64 at = first; at < first + width; at++) means[at] = mean, scales[at] = scale;
    if (!running_mean || has_faulted(faults)) return;
    running_mean[c] = (1 - momentum) * running_mean[c] + momentum * mean;
    running_var[c] = (1 - momentum) * running_var[c] + momentum * (variance * rows / (rows - 1));
}

KERNEL(BLOCK_THREADS)
parameter_gradients(const ThreadGroups groups, const Total *parts, T *dweight, T *dbias,
                    const T *scales) {
    Member me = member_of(groups);
    Sums sums = add_parts(groups, me, 1, parts);
    if (me.leads)
        dweight[me.group] = sums.weighted * scales[me.group], dbias[me.group] = sums.plain;
}

/* The means of dweight and dbias over each group, with each channel's times its weight. */
KERNEL(BLOCK_THREADS)
pool_gradients(const ThreadGroups groups, i64 channels, T *by_variance, T *by_mean,
               const T *dweight, const T *dbias, const T *weight) {
    Member me = member_of(groups);
    i64 width = groups.terms, first = me.group * width;
    Total plain = 0, weighted = 0;
    FOR_TERMS(i, me, groups) {
        Total gain = weight ? weight[first % channels + i] : 1;
        plain += gain * dbias[first + i], weighted += gain * dweight[first + i];
    }
    plain = group_reduce(groups, plain) / width, weighted = group_reduce(groups, weighted) / width;
    FOR_TERMS(i, me, groups) by_variance[first + i] = weighted, by_mean[first + i] = plain;
}

struct Sizes {
    i64 size;
    Divisor channels, pixels; /* of one sample */
    bool has_sets, is_pooled; /* whether dweight and dbias have been through pool_gradients */
    T per_row;
};

/* The output may be the memory of any image that is read. */
struct Operands {
    T *out;
    const T *x, *means, *scales, *weight, *bias, *dy, *dweight, *dbias;
};

template <int N>
DEVICE void map_runs(const Sizes &job, const Operands &of, const Epilogue &after) {
    FOR_EACH(i, job.size / N) {
        i64 at = i * N, row = at;
        int c = peel(row, job.channels);
        if (job.has_sets) peel(row, job.pixels);
        i64 own = job.has_sets ? row * job.channels.value + c : c;
        Run<N> x = read<N>(of.x + at), mean = read<N>(of.means + own);
        Run<N> scale = read<N>(of.scales + own);
        Run<N> gain = scale, result;
        if (of.weight) {
            Run<N> weight = read<N>(of.weight + c);
            UNROLLED_FOR (int e = 0; e < N; e++) gain.at[e] *= weight.at[e];
        }
        if (of.dy) {
            Run<N> dy = read<N>(of.dy + at), dweight = read<N>(of.dweight + own);
            Run<N> dbias = read<N>(of.dbias + own);
            UNROLLED_FOR (int e = 0; e < N; e++) {
                T unit = (x.at[e] - mean.at[e]) * scale.at[e];
                T through_statistics = (unit * dweight.at[e] + dbias.at[e]) * job.per_row;
                result.at[e] = job.is_pooled
                                   ? gain.at[e] * dy.at[e] - scale.at[e] * through_statistics
                                   : gain.at[e] * (dy.at[e] - through_statistics);
            }
        } else {
            Run<N> shift = of.bias ? read<N>(of.bias + c) : Run<N>{};
            UNROLLED_FOR (int e = 0; e < N; e++)
                result.at[e] = (x.at[e] - mean.at[e]) * gain.at[e] + shift.at[e];
        }
        write(of.out + at, finished(result, after, at));
    }
}

/* Given dy, it makes instead the gradient of an x whose own statistics these are. */
KERNEL(256)
normalize(const Sizes job, T *out, const T *x, const T *means, const T *scales, const T *weight,
          const T *bias, const T *dy, const T *dweight, const T *dbias, const T *addend, bool relu,
          const T *mask) {
    Operands operands = {out, x, means, scales, weight, bias, dy, dweight, dbias};
    if (job.channels.value % WIDE == 0 &&
        fit_packs(out, x, means, scales, weight, bias, dy, dweight, dbias, addend, mask))
        map_runs<WIDE>(job, operands, {addend, relu, mask});
    else
        map_runs<1>(job, operands, {addend, relu, mask});
}
