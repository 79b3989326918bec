/* Batch and group normalisation. Images are dense and channels-last, so they are rows of channels;
 * the other operands are contiguous.
 *
 * Statistics, and the sums of a gradient, are [set][channel]. One set covers all the rows in batch
 * normalisation, and one sample's in group normalisation. ints[0] neighbouring channels are a
 * group, and have the same statistics. */
#include "epilogue.h"
#include "scalar_math.h"

enum { MAX_PARTS = 64, SUMMED_ROWS = 32, CENTRE_SAMPLES = 16 };

#define DATA(index) ((real *)launch->views[index].data)

/* How many narrow rows to take as one, so as to fill the vectors. */
static int64_t fold_for(int64_t rows, int64_t channels) {
    int64_t fold = 1;
    while (channels < 64 && channels * fold % 16 && rows % (2 * fold) == 0) fold *= 2;
    return fold;
}

/* Repeats the values of the channels along a folded row. */
static void repeat(real *row, int64_t channels, int64_t length) {
    for (int64_t i = channels; i < length; i++) row[i] = row[i - channels];
}

/* Sums over the rows, in parts that are fixed by the shape. With d = x - centre, a part holds the
 * sums of d and d * d or, given dy, those of dy and dy * d. */
typedef struct {
    const cs_launch *launch;
    const real *x, *dy, *mean;
    int64_t sets, channels, length, padded; /* a folded row has this length */
    int64_t rows, parts;                    /* of one set */
    real *centres;                          /* [set][part][padded] */
    double *sums;                           /* [set][part][2][padded] */
} summing;

static int64_t lay_out_sums(summing *job, const cs_launch *launch) {
    cs_arena arena = {launch->workspace};
    const cs_view *x = &launch->views[launch->outputs];
    *job = (summing){launch, (const real *)x->data, .channels = x->shape[1]};
    job->sets = cs_size(&launch->views[0]) / job->channels;
    job->rows = cs_size(x) / job->channels / job->sets;
    int64_t fold = fold_for(job->rows, job->channels);
    job->rows /= fold, job->length = job->channels * fold;
    job->padded = cs_round_up(job->length, 16);
    job->parts = cs_min(job->rows * job->length / TASK_ELEMENTS, job->rows / SUMMED_ROWS);
    job->parts = cs_max(1, cs_min(job->parts, MAX_PARTS / job->sets));
    job->centres = cs_take(&arena, job->sets * job->parts * job->padded * sizeof(real));
    job->sums = cs_take(&arena, job->sets * job->parts * 2 * job->padded * sizeof(double));
    return arena.used;
}

INLINE int64_t first_row(const summing *job, int64_t part) { return job->rows * part / job->parts; }

INLINE void sum_rows(const summing *job, int with_dy, const real *centre, double *sums,
                     int64_t first, int64_t end, int64_t channel, int vectors, int64_t lanes) {
    vec plain[4] = {0}, weighted[4] = {0};
    for (int64_t row = first; row < end; row++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            int64_t c = channel + v * LANES, offset = row * job->length + c;
            vec d = load_first(job->x + offset, lanes) - load(centre + c);
            vec factor = with_dy ? load_first(job->dy + offset, lanes) : d;
            plain[v] += factor;
            weighted[v] += factor * d;
        }
    real lanes_of[2][4 * LANES];
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        store(lanes_of[0] + v * LANES, plain[v]);
        store(lanes_of[1] + v * LANES, weighted[v]);
    }
    for (int kind = 0; kind < 2; kind++)
        for (int i = 0; i < vectors * LANES; i++)
            sums[kind * job->padded + channel + i] += lanes_of[kind][i];
}

static void sum_part(void *data, int64_t part, int thread) {
    const summing job = *(const summing *)data;
    int64_t first = first_row(&job, part), end = first_row(&job, part + 1);
    real *centre = job.centres + part * job.padded;
    double *sums = job.sums + part * 2 * job.padded;
    memset(sums, 0, 2 * job.padded * sizeof(double));
    memset(centre, 0, job.padded * sizeof(real));
    if (job.dy) {
        memcpy(centre, job.mean + part / job.parts * job.channels, job.channels * sizeof(real));
        repeat(centre, job.channels, job.length);
    } else { /* a rough mean is enough to keep the squares from cancelling */
        int64_t samples = cs_min(CENTRE_SAMPLES, cs_ceil_div(end - first, 4));
        real share = (real)1 / samples;
        for (int sample = 0; sample < samples; sample++) {
            const real *row = job.x + (first + (end - first) * sample / samples) * job.length;
            INDEPENDENT_FOR (int64_t c = 0; c < job.length; c++) centre[c] += row[c] * share;
        }
    }
    for (; first < end; first += SUMMED_ROWS) {
        int64_t stop = cs_min(first + SUMMED_ROWS, end);
        if (job.dy)
            OVER_CHANNELS(job.length, sum_rows, &job, 1, centre, sums, first, stop);
        else
            OVER_CHANNELS(job.length, sum_rows, &job, 0, centre, sums, first, stop);
    }
}

static int64_t plan_sums(const cs_launch *launch) { return lay_out_sums(&(summing){0}, launch); }

static void finish_statistics(void *data, int64_t set, int thread) {
    const summing job = *(const summing *)data;
    const cs_launch *launch = job.launch;
    const real *centres = job.centres + set * job.parts * job.padded;
    double *plain = job.sums + set * job.parts * 2 * job.padded, *squares = plain + job.padded;
    /* Move every part to the first one's centre, and then every channel to its group's first. */
    for (int64_t part = 1; part < job.parts; part++) {
        const double *sums = plain + part * 2 * job.padded;
        double rows = (double)(first_row(&job, part + 1) - first_row(&job, part));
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
static void run_statistics(cs_launch *launch) {
    summing job;
    lay_out_sums(&job, launch);
    cs_parallel(launch->threads, job.sets * job.parts, sum_part, &job);
    cs_parallel(launch->threads, job.sets, finish_statistics, &job);
}

static void finish_parameter_gradients(void *data, int64_t set, int thread) {
    const summing job = *(const summing *)data;
    const cs_launch *launch = job.launch;
    double *sums = job.sums + set * job.parts * 2 * job.padded;
    for (int64_t part = 1; part < job.parts; part++)
        INDEPENDENT_FOR (int64_t i = 0; i < 2 * job.padded; i++)
            sums[i] += sums[part * 2 * job.padded + i];
    for (int64_t i = job.length - 1; i >= job.channels; i--) {
        sums[i - job.channels] += sums[i];
        sums[job.padded + i - job.channels] += sums[job.padded + i];
    }
    INDEPENDENT_FOR (int64_t c = 0; c < job.channels; c++) {
        int64_t at = set * job.channels + c;
        DATA(0)[at] = (real)(sums[job.padded + c] * DATA(5)[at]);
        DATA(1)[at] = (real)sums[c];
    }
}

/* dweight, dbias <- x, dy, mean, 1 / std */
static void run_parameter_gradients(cs_launch *launch) {
    summing job;
    lay_out_sums(&job, launch);
    job.dy = DATA(3), job.mean = DATA(4);
    cs_parallel(launch->threads, job.sets * job.parts, sum_part, &job);
    cs_parallel(launch->threads, job.sets, finish_parameter_gradients, &job);
}

/* out = (x - mean) * slope + shift, plus dy * gain if there is a dy. */
typedef struct {
    const cs_launch *launch;
    real *out, *mean, *slope, *shift, *gain; /* all but the first are [set][padded] */
    const real *x, *dy;
    int64_t sets, channels, length, padded; /* a folded row has this length */
    int64_t rows, tasks;                    /* of one set */
    epilogue after;
} mapping;

static int64_t lay_out_map(mapping *job, const cs_launch *launch) {
    cs_arena arena = {launch->workspace};
    *job = (mapping){launch, DATA(0), .x = DATA(1), .channels = launch->views[0].shape[1]};
    job->sets = cs_size(&launch->views[2]) / job->channels;
    job->rows = cs_size(&launch->views[0]) / job->channels / job->sets;
    int64_t fold = fold_for(job->rows, job->channels);
    job->rows /= fold, job->length = job->channels * fold;
    job->padded = cs_round_up(job->length, 16);
    job->tasks = cs_ceil_div(job->rows, cs_ceil_div(TASK_ELEMENTS, job->length));
    real **vectors[] = {&job->mean, &job->slope, &job->shift, &job->gain};
    for (int i = 0; i < 4; i++)
        *vectors[i] = cs_take(&arena, job->sets * job->padded * sizeof(real));
    if (arena.memory) memset(arena.memory, 0, arena.used);
    return arena.used;
}

INLINE mapping of_set(const void *data, int64_t set) {
    mapping job = *(const mapping *)data;
    int64_t start = set * job.padded;
    job.mean += start, job.slope += start, job.shift += start, job.gain += start;
    return job;
}

static void repeat_factors(const mapping *job) {
    real *vectors[] = {job->mean, job->slope, job->shift, job->gain};
    for (int i = 0; i < 4; i++) repeat(vectors[i], job->channels, job->length);
}

INLINE void map_row(const mapping *job, int64_t start, int64_t c, int vectors, int64_t lanes) {
    UNROLLED_FOR (int v = 0; v < vectors; v++, c += LANES) {
        vec d = load_first(job->x + start + c, lanes) - load(job->mean + c);
        vec value = d * load(job->slope + c) + load(job->shift + c);
        if (job->dy) value += load_first(job->dy + start + c, lanes) * load(job->gain + c);
        finish(&job->after, job->out, start + c, value, lanes);
    }
}

static void map_rows(void *data, int64_t task, int thread) {
    const mapping job = of_set(data, task / ((const mapping *)data)->tasks);
    int64_t end = job.rows * (task + 1) / job.tasks;
    for (int64_t row = job.rows * task / job.tasks; row < end; row++)
        OVER_CHANNELS(job.length, map_row, &job, row * job.length);
}

static int64_t plan_map(const cs_launch *launch) { return lay_out_map(&(mapping){0}, launch); }

static void prepare_normalize(void *data, int64_t set, int thread) {
    const mapping job = of_set(data, set);
    const cs_launch *launch = job.launch;
    const real *mean = DATA(2) + set * job.channels, *scale = DATA(3) + set * job.channels;
    const real *weight = DATA(4), *bias = DATA(5);
    INDEPENDENT_FOR (int64_t c = 0; c < job.channels; c++) {
        job.mean[c] = mean[c];
        job.slope[c] = scale[c] * (weight ? weight[c] : 1);
        job.shift[c] = bias ? bias[c] : 0;
    }
    repeat_factors(&job);
}

/* y <- x, mean, 1 / std, weight (or None), bias (or None) */
static void run_normalize(cs_launch *launch) {
    mapping job;
    lay_out_map(&job, launch);
    job.after = epilogue_of(launch, 6);
    cs_parallel(launch->threads, job.sets, prepare_normalize, &job);
    cs_parallel(launch->threads, job.sets * job.tasks, map_rows, &job);
}

static void prepare_input_gradient(void *data, int64_t set, int thread) {
    const mapping job = of_set(data, set);
    const cs_launch *launch = job.launch;
    int64_t start = set * job.channels, width = launch->ints[0];
    const real *scale = DATA(3) + start, *dweight = DATA(6) + start, *dbias = DATA(7) + start;
    double share = -1 / ((double)job.rows * width * (job.length / job.channels));
    memcpy(job.mean, DATA(2) + start, job.channels * sizeof(real));
    for (int64_t first = 0; first < job.channels; first += width) {
        double by_variance = 0, by_mean = 0;
        for (int64_t c = first; c < first + width; c++) {
            job.gain[c] = scale[c] * (DATA(4) ? DATA(4)[c] : 1);
            by_variance += (double)job.gain[c] * dweight[c];
            by_mean += (double)job.gain[c] * dbias[c];
        }
        real slope = (real)(by_variance * scale[first] * share), shift = (real)(by_mean * share);
        for (int64_t c = first; c < first + width; c++) job.slope[c] = slope, job.shift[c] = shift;
    }
    repeat_factors(&job);
}

/* dx <- x, mean, 1 / std, weight (or None), dy, dweight, dbias, where the statistics were x's */
static void run_input_gradient(cs_launch *launch) {
    mapping job;
    lay_out_map(&job, launch);
    job.dy = DATA(5);
    cs_parallel(launch->threads, job.sets, prepare_input_gradient, &job);
    cs_parallel(launch->threads, job.sets * job.tasks, map_rows, &job);
}

const cs_kernel OF_REAL(batch_norm)[] = {
    {"batch_statistics", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_sums, run_statistics, NULL},
    {"batch_norm", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_map, run_normalize, NULL},
    {"batch_norm_parameter_gradients", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_sums,
     run_parameter_gradients, NULL},
    {"batch_norm_input_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_map, run_input_gradient,
     NULL},
    {0},
};
