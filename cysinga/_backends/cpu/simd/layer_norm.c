/* Layer normalization of the rows of a matrix. Every operand is contiguous. RMS normalization is
 * the same with no mean and no bias, and leaves those operands out. */
#include "lanes.h"
#include "scalar_math.h"

enum { MOST_PARTS = 64 };  /* of the sums down the columns */
enum { RUN = 64 * LANES }; /* this many terms are summed in vectors, and such sums in double */

/* Sets `total` to the sum of an expression in `i` and `lanes`, which is 0 in the other lanes. */
#define SUM_OF_ROW(total, length, expression)                                  \
    for (int64_t start = 0; start < (length); start += RUN) {                  \
        vec even = splat(0), odd = splat(0);                                   \
        for (int64_t i = start; i < cs_min(start + RUN, length); i += LANES) { \
            int64_t lanes = cs_min(LANES, (length) - i);                       \
            vec sum = even + (expression);                                     \
            even = odd, odd = sum;                                             \
        }                                                                      \
        total += sum_of_lanes(even + odd);                                     \
    }

INLINE vec centred(const real *x, int64_t lanes, real mean) {
    vec difference = load_first(x, lanes) - mean;
    return lanes < LANES ? keep(first_lanes(lanes), difference) : difference;
}

INLINE vec squared(vec value) { return value * value; }

INLINE int64_t rows_per_task(const cs_view *x) {
    return cs_max(cs_ceil_div(TASK_ELEMENTS, x->shape[1]), cs_ceil_div(x->shape[0], MOST_PARTS));
}

INLINE int64_t tasks_for(const cs_view *x) { return cs_ceil_div(x->shape[0], rows_per_task(x)); }

#define OPERAND(index) ((real *)launch->views[index].data)

static void normalize_rows(void *data, int64_t task, int thread) {
    const cs_launch *launch = data;
    int64_t length = launch->views[0].shape[1], rows = rows_per_task(launch->views);
    const real *weight = OPERAND(4), *bias = OPERAND(5);
    for (int64_t r = task * rows; r < cs_min((task + 1) * rows, launch->views[0].shape[0]); r++) {
        const real *x = OPERAND(3) + r * length;
        real *y = OPERAND(0) + r * length;
        /* Measuring from the first value keeps a large mean from rounding the sum. */
        real origin = isfinite(x[0]) ? x[0] : 0;
        double sum = 0, squares = 0;
        if (bias) SUM_OF_ROW(sum, length, centred(x + i, lanes, origin));
        real mean = bias ? (real)(origin + sum / length) : 0;
        SUM_OF_ROW(squares, length, squared(centred(x + i, lanes, mean)));
        real scale = (real)(1 / sqrt(squares / length + launch->reals[0]));
        OPERAND(2)[r] = scale;
        if (bias) {
            OPERAND(1)[r] = mean;
            INDEPENDENT_FOR (int64_t i = 0; i < length; i++)
                y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
        } else {
            INDEPENDENT_FOR (int64_t i = 0; i < length; i++) y[i] = x[i] * scale * weight[i];
        }
    }
}

/* y, mean, scale (1 / std) <- x, weight, bias. reals: eps. */
static void run_forward(cs_launch *launch) {
    cs_parallel(launch->threads, tasks_for(launch->views), normalize_rows, launch);
}

static void differentiate_rows(void *data, int64_t task, int thread) {
    const cs_launch *launch = data;
    int64_t length = launch->views[0].shape[1], rows = rows_per_task(launch->views);
    const real *means = OPERAND(4), *weight = OPERAND(6);
    real *dweight = (real *)launch->workspace + 2 * task * length, *dbias = dweight + length;
    memset(dweight, 0, 2 * length * sizeof(real));
    for (int64_t r = task * rows; r < cs_min((task + 1) * rows, launch->views[0].shape[0]); r++) {
        const real *x = OPERAND(3) + r * length, *dy = OPERAND(7) + r * length;
        real *dx = OPERAND(0) + r * length, mean = means ? means[r] : 0, scale = OPERAND(5)[r];
        double sum = 0, moment = 0;
#define WEIGHTED (load_first(dy + i, lanes) * load_first(weight + i, lanes))
        if (means) SUM_OF_ROW(sum, length, WEIGHTED);
        SUM_OF_ROW(moment, length, WEIGHTED * centred(x + i, lanes, mean));
        real shift = (real)(sum / length), slope = (real)(moment * scale / length);
        INDEPENDENT_FOR (int64_t i = 0; i < length; i++) {
            real normal = (x[i] - mean) * scale, g = dy[i];
            dweight[i] += g * normal, dbias[i] += g;
            dx[i] = (g * weight[i] - shift - normal * slope) * scale;
        }
    }
}

static int64_t plan_gradient(const cs_launch *launch) {
    return 2 * tasks_for(launch->views) * launch->views[0].shape[1] * sizeof(real);
}

/* dx, dweight, dbias <- x, mean, scale, weight, dy */
static void run_gradient(cs_launch *launch) {
    int64_t length = launch->views[0].shape[1], tasks = tasks_for(launch->views);
    real *totals = (real *)launch->workspace;
    cs_parallel(launch->threads, tasks, differentiate_rows, launch);
    for (int64_t task = 1; task < tasks; task++)
        INDEPENDENT_FOR (int64_t i = 0; i < 2 * length; i++)
            totals[i] += totals[2 * task * length + i];
    memcpy(OPERAND(1), totals, length * sizeof(real));
    if (OPERAND(2)) memcpy(OPERAND(2), totals + length, length * sizeof(real));
}

const cs_kernel OF_REAL(layer_norm)[] = {
    {"layer_norm", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_forward, NULL},
    {"layer_norm_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_gradient, run_gradient, NULL},
    {"rms_norm", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_forward, NULL},
    {"rms_norm_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_gradient, run_gradient, NULL},
    {0},
};
