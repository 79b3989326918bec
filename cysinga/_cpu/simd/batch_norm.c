/* Batch normalisation. Images are dense and channels-last, so they are rows of channels; the
 * per-channel operands are contiguous. */
#include "epilogue.h"
#include "scalar_math.h"

enum { MAX_PARTS = 64, SUMMED_ROWS = 32, CENTRE_SAMPLES = 16 };

#define DATA(index) ((real *)launch->views[index].data)

/* Sums over the rows, in parts that are fixed by the shape. With d = x - centre, a part holds the
 * sums of d and d * d or, given dy, those of dy and dy * d. */
typedef struct {
    const real *x, *dy, *mean;
    int64_t rows, channels, padded, parts;
    real *centres; /* [part][padded] */
    double *sums;  /* [part][2][padded] */
} summing;

static int64_t lay_out_sums(summing *job, const cs_view *x, char *memory) {
    cs_arena arena = {memory, 0};
    *job = (summing){.x = (const real *)x->data, .channels = x->shape[1]};
    job->rows = cs_size(x) / job->channels;
    job->padded = cs_round_up(job->channels, 16);
    job->parts = cs_min(cs_size(x) / TASK_ELEMENTS, job->rows / SUMMED_ROWS);
    job->parts = cs_max(1, cs_min(job->parts, MAX_PARTS));
    job->centres = cs_take(&arena, job->parts * job->padded * sizeof(real));
    job->sums = cs_take(&arena, job->parts * 2 * job->padded * sizeof(double));
    return arena.used;
}

INLINE int64_t first_row(const summing *job, int64_t part) { return job->rows * part / job->parts; }

INLINE void sum_rows(const summing *job, int with_dy, const real *centre, double *sums,
                     int64_t first, int64_t end, int64_t channel, int vectors, int64_t lanes) {
    vec plain[4] = {0}, weighted[4] = {0};
    for (int64_t row = first; row < end; row++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            int64_t c = channel + v * LANES, offset = row * job->channels + c;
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
        memcpy(centre, job.mean, job.channels * sizeof(real));
    } else { /* a rough mean is enough to keep the squares from cancelling */
        for (int sample = 0; sample < CENTRE_SAMPLES; sample++) {
            const real *row =
                job.x + (first + (end - first) * sample / CENTRE_SAMPLES) * job.channels;
            for (int64_t c = 0; c < job.channels; c++) centre[c] += row[c] / CENTRE_SAMPLES;
        }
    }
    for (; first < end; first += SUMMED_ROWS) {
        int64_t stop = cs_min(first + SUMMED_ROWS, end);
        if (job.dy)
            OVER_CHANNELS(job.channels, sum_rows, &job, 1, centre, sums, first, stop);
        else
            OVER_CHANNELS(job.channels, sum_rows, &job, 0, centre, sums, first, stop);
    }
}

static int64_t plan_sums(const cs_launch *launch) {
    summing job;
    return lay_out_sums(&job, &launch->views[launch->outputs], NULL);
}

/* mean, 1 / std, running mean, running variance (or None for both) <- x. reals: momentum, eps. */
static void run_statistics(cs_launch *launch) {
    summing job;
    lay_out_sums(&job, &launch->views[4], launch->workspace);
    cs_parallel(launch->threads, job.parts, sum_part, &job);
    /* Move every part to the first one's centre, in double. */
    double *plain = job.sums, *squares = job.sums + job.padded, momentum = launch->reals[0];
    for (int64_t part = 1; part < job.parts; part++) {
        const double *sums = job.sums + part * 2 * job.padded;
        double rows = (double)(first_row(&job, part + 1) - first_row(&job, part));
        INDEPENDENT_FOR (int64_t c = 0; c < job.channels; c++) {
            double shift = (double)job.centres[part * job.padded + c] - job.centres[c];
            plain[c] += sums[c] + rows * shift;
            squares[c] += sums[job.padded + c] + shift * (2 * sums[c] + rows * shift);
        }
    }
    for (int64_t c = 0; c < job.channels; c++) {
        double shift = plain[c] / job.rows, mean = job.centres[c] + shift;
        double variance = squares[c] / job.rows - shift * shift;
        variance = variance < 0 ? 0 : variance;
        DATA(0)[c] = (real)mean;
        DATA(1)[c] = (real)(1 / sqrt(variance + launch->reals[1]));
        if (!DATA(2)) continue;
        variance *= (double)job.rows / (job.rows - 1);
        DATA(2)[c] = (real)((1 - momentum) * DATA(2)[c] + momentum * mean);
        DATA(3)[c] = (real)((1 - momentum) * DATA(3)[c] + momentum * variance);
    }
}

/* dweight, dbias <- x, dy, mean, 1 / std */
static void run_parameter_gradients(cs_launch *launch) {
    summing job;
    lay_out_sums(&job, &launch->views[2], launch->workspace);
    job.dy = DATA(3), job.mean = DATA(4);
    cs_parallel(launch->threads, job.parts, sum_part, &job);
    for (int64_t part = 1; part < job.parts; part++)
        INDEPENDENT_FOR (int64_t i = 0; i < 2 * job.padded; i++)
            job.sums[i] += job.sums[part * 2 * job.padded + i];
    for (int64_t c = 0; c < job.channels; c++) {
        DATA(0)[c] = (real)(job.sums[job.padded + c] * DATA(5)[c]);
        DATA(1)[c] = (real)job.sums[c];
    }
}

/* out = (x - mean) * slope + shift, plus dy * gain if there is a dy. */
typedef struct {
    real *out, *mean, *slope, *shift, *gain;
    const real *x, *dy;
    int64_t rows, channels, rows_per_task;
    epilogue after;
} mapping;

static int64_t lay_out_map(mapping *job, const cs_launch *launch, char *memory) {
    cs_arena arena = {memory, 0};
    *job = (mapping){.out = DATA(0), .x = DATA(1), .channels = launch->views[0].shape[1]};
    job->rows = cs_size(&launch->views[0]) / job->channels;
    job->rows_per_task = cs_ceil_div(TASK_ELEMENTS, job->channels);
    real **vectors[] = {&job->mean, &job->slope, &job->shift, &job->gain};
    for (int i = 0; i < 4; i++) *vectors[i] = cs_take(&arena, job->channels * sizeof(real));
    if (memory) memset(memory, 0, arena.used);
    return arena.used;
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
    const mapping job = *(const mapping *)data;
    int64_t end = cs_min((task + 1) * job.rows_per_task, job.rows);
    for (int64_t row = task * job.rows_per_task; row < end; row++)
        OVER_CHANNELS(job.channels, map_row, &job, row * job.channels);
}

static int64_t plan_map(const cs_launch *launch) {
    mapping job;
    return lay_out_map(&job, launch, NULL);
}

/* y <- x, mean, 1 / std, weight (or None), bias (or None) */
static void run_normalize(cs_launch *launch) {
    mapping job;
    lay_out_map(&job, launch, launch->workspace);
    job.after = epilogue_of(launch, 6);
    for (int64_t c = 0; c < job.channels; c++) {
        job.mean[c] = DATA(2)[c];
        job.slope[c] = DATA(3)[c] * (DATA(4) ? DATA(4)[c] : 1);
        job.shift[c] = DATA(5) ? DATA(5)[c] : 0;
    }
    cs_parallel(launch->threads, cs_ceil_div(job.rows, job.rows_per_task), map_rows, &job);
}

/* dx <- x, mean, 1 / std, weight (or None), dy, dweight, dbias, where the statistics were x's */
static void run_input_gradient(cs_launch *launch) {
    mapping job;
    lay_out_map(&job, launch, launch->workspace);
    job.dy = DATA(5);
    for (int64_t c = 0; c < job.channels; c++) {
        job.mean[c] = DATA(2)[c];
        job.gain[c] = DATA(3)[c] * (DATA(4) ? DATA(4)[c] : 1);
        job.slope[c] = -job.gain[c] * DATA(3)[c] * DATA(6)[c] / job.rows;
        job.shift[c] = -job.gain[c] * DATA(7)[c] / job.rows;
    }
    cs_parallel(launch->threads, cs_ceil_div(job.rows, job.rows_per_task), map_rows, &job);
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
