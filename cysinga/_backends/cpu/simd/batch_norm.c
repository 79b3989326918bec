/* Batch and group normalisation. Images are dense and channels-last, so they are rows of channels;
 * the other operands are contiguous.
 *
 * Statistics, and the sums of a gradient, are [set][channel]. One set covers all the rows in batch
 * normalisation, and one sample's in group normalisation. ints[0] neighbouring channels are a
 * group, and have the same statistics. */
#include "epilogue.h"
#include "scalar_math.h"

enum { SUMMED_ROWS = 32, CENTRE_SAMPLES = 16 };

#define DATA(index) ((real *)launch->views[index].data)

/* Narrow rows are folded, several into one, so as to fill the vectors. */
static cs_rows folded_rows(const cs_view *x, const cs_view *statistics) {
    int64_t channels = x->shape[1], sets = cs_size(statistics) / channels;
    cs_rows shape = {sets, cs_size(x) / channels / sets, channels};
    while (channels < 64 && shape.width % 16 && shape.rows % 2 == 0)
        shape.rows /= 2, shape.width *= 2;
    return shape;
}

/* Repeats the values of the channels along a folded row. */
static void repeat(real *row, int64_t channels, int64_t length) {
    for (int64_t i = channels; i < length; i++) row[i] = row[i - channels];
}

/* Sums over the rows, with a part for each block. With d = x - centre, a part holds the sums of d
 * and d * d or, given dy, those of dy and dy * d. */
typedef struct {
    const cs_launch *launch;
    int64_t sets, channels, length, padded; /* a folded row has this length */
    int64_t rows, part_rows, parts;         /* of one set */
    real *centres;                          /* [set][part][padded], or with dy [set][padded] */
    real *sums;                             /* [set][part][2][padded] */
    double *totals;                         /* [set][2][padded] */
    int64_t bytes;
} summing;

static cs_rows summed_rows(const cs_launch *launch) {
    return folded_rows(&launch->views[launch->outputs], launch->views);
}

INLINE int has_dy(const cs_launch *launch) { return launch->outputs == 2; }

static summing lay_out_sums(const cs_launch *launch) {
    cs_arena arena = {launch->workspace};
    cs_rows shape = summed_rows(launch);
    summing job = {launch,
                   shape.sets,
                   launch->views[launch->outputs].shape[1],
                   shape.width,
                   cs_round_up(shape.width, 16),
                   shape.rows,
                   cs_block_rows(shape),
                   cs_blocks_per_set(shape)};
    int64_t row = job.sets * job.padded;
    job.centres = cs_take(&arena, (has_dy(launch) ? 1 : job.parts) * row * sizeof(real));
    job.sums = cs_take(&arena, job.parts * 2 * row * sizeof(real));
    job.totals = cs_take(&arena, 2 * row * sizeof(double));
    job.bytes = arena.used;
    return job;
}

static int64_t plan_sums(const cs_launch *launch) { return lay_out_sums(launch).bytes; }

typedef struct {
    const real *x, *dy, *centre;
    real *sums;
    int64_t length, padded;
} part;

INLINE void sum_rows(const part *of, int with_dy, int64_t first, int64_t end, int64_t channel,
                     int vectors, int64_t lanes) {
    vec plain[4] = {0}, weighted[4] = {0};
    for (int64_t row = first; row < end; row++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            int64_t c = channel + v * LANES, offset = row * of->length + c;
            vec d = load_first(of->x + offset, lanes) - load(of->centre + c);
            vec factor = with_dy ? load_first(of->dy + offset, lanes) : d;
            plain[v] += factor;
            weighted[v] += factor * d;
        }
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        real *to = of->sums + channel + v * LANES;
        store(to, first ? load(to) + plain[v] : plain[v]);
        store(to + of->padded, first ? load(to + of->padded) + weighted[v] : weighted[v]);
    }
}

static void sum_block(const cs_launch *launch, const cs_block *block) {
    const summing job = lay_out_sums(launch);
    const real *x = cs_block_data(launch, block, launch->outputs);
    const real *dy = has_dy(launch) ? cs_block_data(launch, block, 3) : NULL;
    real *centre = job.centres + (dy ? block->index / job.parts : block->index) * job.padded;
    const part own = {x,          dy,        centre, job.sums + block->index * 2 * job.padded,
                      job.length, job.padded};
    int64_t rows = block->count / job.length;
    if (!dy) { /* a rough mean is enough to keep the squares from cancelling */
        int64_t samples = cs_min(CENTRE_SAMPLES, cs_ceil_div(rows, 4));
        real share = (real)1 / samples;
        memset(centre, 0, job.padded * sizeof(real));
        for (int sample = 0; sample < samples; sample++) {
            const real *row = x + rows * sample / samples * job.length;
            INDEPENDENT_FOR (int64_t c = 0; c < job.length; c++) centre[c] += row[c] * share;
        }
    }
    for (int64_t first = 0; first < rows; first += SUMMED_ROWS) {
        int64_t end = cs_min(first + SUMMED_ROWS, rows);
        if (dy)
            OVER_CHANNELS(job.length, sum_rows, &own, 1, first, end);
        else
            OVER_CHANNELS(job.length, sum_rows, &own, 0, first, end);
    }
}

/* The sum of a group's squares about `centre`, for when it has overflowed the dtype. */
static double wide_squares(const summing *job, int64_t set, int64_t first, double centre) {
    const cs_launch *launch = job->launch;
    const real *x = DATA(launch->outputs) + set * job->rows * job->length;
    double sum = 0;
    for (int64_t start = first; start < job->rows * job->length; start += job->channels)
        for (int64_t at = start; at < start + launch->ints[0]; at++)
            sum += (x[at] - centre) * (x[at] - centre);
    return sum;
}

static void finish_statistics(void *data, int64_t set, int thread) {
    const summing job = *(const summing *)data;
    const cs_launch *launch = job.launch;
    const real *centres = job.centres + set * job.parts * job.padded;
    double *plain = job.totals + set * 2 * job.padded, *squares = plain + job.padded;
    memset(plain, 0, 2 * job.padded * sizeof(double));
    /* Move every part to the first one's centre, and then every channel to its group's first. */
    for (int64_t part = 0; part < job.parts; part++) {
        const real *sums = job.sums + (set * job.parts + part) * 2 * job.padded;
        double rows = (double)cs_min(job.part_rows, job.rows - part * job.part_rows);
        INDEPENDENT_FOR (int64_t c = 0; c < job.length; c++) {
            double shift = (double)centres[part * job.padded + c] - centres[c];
            plain[c] += sums[c] + rows * shift;
            squares[c] += sums[job.padded + c] + shift * (2 * sums[c] + rows * shift);
        }
    }
    int64_t width = launch->ints[0];
    double rows = (double)job.rows, count = rows * width * (job.length / job.channels);
    double momentum = launch->reals[0];
    for (int64_t first = 0; first < job.channels; first += width) {
        double total = 0, square = 0;
        for (int64_t start = first; start < job.length; start += job.channels)
            for (int64_t c = start; c < start + width; c++) {
                double shift = (double)centres[c] - centres[first];
                total += plain[c] + rows * shift;
                square += squares[c] + shift * (2 * plain[c] + rows * shift);
            }
        if (isinf(square)) square = wide_squares(&job, set, first, centres[first]);
        double shift = total / count, mean = centres[first] + shift;
        double variance = square / count - shift * shift;
        variance = variance < 0 ? 0 : variance;
        real scale = (real)(1 / sqrt(variance + launch->reals[1]));
        for (int64_t at = set * job.channels + first, end = at + width; at < end; at++)
            DATA(0)[at] = (real)mean, DATA(1)[at] = scale;
        if (!DATA(2)) continue;
        variance *= count / (count - 1);
        DATA(2)[first] = (real)((1 - momentum) * DATA(2)[first] + momentum * mean);
        DATA(3)[first] = (real)((1 - momentum) * DATA(3)[first] + momentum * variance);
    }
}

/* mean, 1 / std, running mean, running variance <- x. reals: momentum, eps. The running ones may
 * both be None, and must be unless there is one set and a channel to each group. */
static void end_statistics(const cs_launch *launch) {
    summing job = lay_out_sums(launch);
    cs_parallel(launch->threads, job.sets, finish_statistics, &job);
}

static const cs_blockwise statistics = {summed_rows, NULL, sum_block, end_statistics};

static void start_parameter_gradients(const cs_launch *launch) {
    const summing job = lay_out_sums(launch);
    memset(job.centres, 0, job.sets * job.padded * sizeof(real));
    for (int64_t set = 0; set < job.sets; set++) {
        real *centre = job.centres + set * job.padded;
        memcpy(centre, DATA(4) + set * job.channels, job.channels * sizeof(real));
        repeat(centre, job.channels, job.length);
    }
}

static void finish_parameter_gradients(void *data, int64_t set, int thread) {
    const summing job = *(const summing *)data;
    const cs_launch *launch = job.launch;
    double *plain = job.totals + set * 2 * job.padded, *weighted = plain + job.padded;
    memset(plain, 0, 2 * job.padded * sizeof(double));
    for (int64_t part = 0; part < job.parts; part++) {
        const real *sums = job.sums + (set * job.parts + part) * 2 * job.padded;
        INDEPENDENT_FOR (int64_t c = 0; c < job.length; c++)
            plain[c] += sums[c], weighted[c] += sums[job.padded + c];
    }
    for (int64_t i = job.length - 1; i >= job.channels; i--)
        plain[i - job.channels] += plain[i], weighted[i - job.channels] += weighted[i];
    INDEPENDENT_FOR (int64_t c = 0; c < job.channels; c++) {
        int64_t at = set * job.channels + c;
        DATA(0)[at] = (real)(weighted[c] * DATA(5)[at]);
        DATA(1)[at] = (real)plain[c];
    }
}

/* dweight, dbias <- x, dy, mean, 1 / std */
static void end_parameter_gradients(const cs_launch *launch) {
    summing job = lay_out_sums(launch);
    cs_parallel(launch->threads, job.sets, finish_parameter_gradients, &job);
}

static const cs_blockwise parameter_gradients = {summed_rows, start_parameter_gradients, sum_block,
                                                 end_parameter_gradients};

/* out = (x - mean) * slope + shift. With a dy, it is (x - mean) * unit * slope + shift + dy * gain,
 * where the unit is a power of two that keeps the square of a tiny 1 / std out of the slope. */
enum { FACTORS = 5 };
typedef struct {
    real *mean, *slope, *shift, *gain, *unit;
    int64_t channels, length, padded; /* a folded row has this length */
} factors;

static cs_rows mapped_rows(const cs_launch *launch) {
    return folded_rows(launch->views, launch->views + 2);
}

static int64_t plan_map(const cs_launch *launch) {
    cs_rows shape = mapped_rows(launch);
    return shape.sets * FACTORS * cs_round_up(shape.width, 16) * sizeof(real);
}

INLINE factors factors_of(const cs_launch *launch, cs_rows shape, int64_t set) {
    int64_t padded = cs_round_up(shape.width, 16);
    real *first = (real *)launch->workspace + set * FACTORS * padded;
    return (factors){first,
                     first + padded,
                     first + 2 * padded,
                     first + 3 * padded,
                     first + 4 * padded,
                     launch->views[0].shape[1],
                     shape.width,
                     padded};
}

static factors cleared_factors(const cs_launch *launch, int64_t set) {
    factors of = factors_of(launch, mapped_rows(launch), set);
    memset(of.mean, 0, FACTORS * of.padded * sizeof(real));
    return of;
}

static void repeat_factors(const factors *of) {
    for (int i = 0; i < FACTORS; i++) repeat(of->mean + i * of->padded, of->channels, of->length);
}

typedef struct {
    factors by;
    real *out;
    const real *x, *dy;
    epilogue after;
} mapping;

INLINE void map_row(const mapping *job, int64_t start, int64_t c, int vectors, int64_t lanes) {
    UNROLLED_FOR (int v = 0; v < vectors; v++, c += LANES) {
        vec d = load_first(job->x + start + c, lanes) - load(job->by.mean + c);
        if (job->dy) d *= load(job->by.unit + c);
        vec value = d * load(job->by.slope + c) + load(job->by.shift + c);
        if (job->dy) value += load_first(job->dy + start + c, lanes) * load(job->by.gain + c);
        finish(&job->after, job->out, start + c, value, lanes);
    }
}

INLINE void map_block(const cs_launch *launch, const cs_block *block, const real *dy,
                      epilogue after) {
    cs_rows shape = mapped_rows(launch);
    const mapping job = {factors_of(launch, shape, block->index / cs_blocks_per_set(shape)),
                         cs_block_data(launch, block, 0), cs_block_data(launch, block, 1), dy,
                         after};
    for (int64_t start = 0, end = block->count; start < end; start += shape.width)
        OVER_CHANNELS(shape.width, map_row, &job, start);
}

static void prepare_normalize(void *data, int64_t set, int thread) {
    const cs_launch *launch = data;
    const factors by = cleared_factors(launch, set);
    const real *mean = DATA(2) + set * by.channels, *scale = DATA(3) + set * by.channels;
    const real *weight = DATA(4), *bias = DATA(5);
    INDEPENDENT_FOR (int64_t c = 0; c < by.channels; c++) {
        by.mean[c] = mean[c];
        by.slope[c] = scale[c] * (weight ? weight[c] : 1);
        by.shift[c] = bias ? bias[c] : 0;
    }
    repeat_factors(&by);
}

static void start_normalize(const cs_launch *launch) {
    cs_parallel(launch->threads, mapped_rows(launch).sets, prepare_normalize, (void *)launch);
}

/* y <- x, mean, 1 / std, weight (or None), bias (or None), and optionally an epilogue */
static void normalize_block(const cs_launch *launch, const cs_block *block) {
    epilogue after = epilogue_of(launch, 6);
    after.addend = cs_block_data(launch, block, 6), after.mask = cs_block_data(launch, block, 7);
    if (has_work(&after))
        map_block(launch, block, NULL, after);
    else
        map_block(launch, block, NULL, (epilogue){0});
}

static const cs_blockwise normalize = {mapped_rows, start_normalize, normalize_block};

static void prepare_input_gradient(void *data, int64_t set, int thread) {
    const cs_launch *launch = data;
    const factors by = cleared_factors(launch, set);
    int64_t start = set * by.channels, width = launch->ints[0];
    const real *scale = DATA(3) + start, *dweight = DATA(6) + start, *dbias = DATA(7) + start;
    double share = -1 / ((double)mapped_rows(launch).rows * width * (by.length / by.channels));
    memcpy(by.mean, DATA(2) + start, by.channels * sizeof(real));
    for (int64_t first = 0; first < by.channels; first += width) {
        double by_variance = 0, by_mean = 0;
        for (int64_t c = first; c < first + width; c++) {
            by.gain[c] = scale[c] * (DATA(4) ? DATA(4)[c] : 1);
            by_variance += (double)by.gain[c] * dweight[c];
            by_mean += (double)by.gain[c] * dbias[c];
        }
        real unit = scale[first] < 0x1p-20 ? (real)ldexp(1, ilogb(scale[first] + 0x1p-120)) : 1;
        real slope = (real)(by_variance * scale[first] * share / unit);
        real shift = (real)(by_mean * share);
        for (int64_t c = first; c < first + width; c++)
            by.slope[c] = slope, by.shift[c] = shift, by.unit[c] = unit;
    }
    repeat_factors(&by);
}

static void start_input_gradient(const cs_launch *launch) {
    cs_parallel(launch->threads, mapped_rows(launch).sets, prepare_input_gradient, (void *)launch);
}

/* dx <- x, mean, 1 / std, weight (or None), dy, dweight, dbias, where the statistics were x's */
static void input_gradient_block(const cs_launch *launch, const cs_block *block) {
    map_block(launch, block, cs_block_data(launch, block, 5), (epilogue){0});
}

static const cs_blockwise input_gradient = {mapped_rows, start_input_gradient,
                                            input_gradient_block};

const cs_kernel OF_REAL(batch_norm)[] = {
    {"batch_statistics", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_sums, CS_IN_BLOCKS(statistics)},
    {"batch_norm", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_map, CS_IN_BLOCKS(normalize)},
    {"batch_norm_parameter_gradients", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_sums,
     CS_IN_BLOCKS(parameter_gradients)},
    {"batch_norm_input_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_map,
     CS_IN_BLOCKS(input_gradient)},
    {0},
};
