/* Layer normalization of the rows of a matrix. Every operand is contiguous. RMS normalization is
 * the same with no mean and no bias, and leaves those operands out. */
#include "lanes.h"
#include "scalar_math.h"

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

static cs_rows rows_of(const cs_launch *launch) {
    return (cs_rows){1, launch->views[0].shape[0], launch->views[0].shape[1]};
}

#define OPERAND(index) ((real *)launch->views[index].data)

/* y, mean, scale (1 / std) <- x, weight, bias. reals: eps. */
static void normalize_block(const cs_launch *launch, const cs_block *block) {
    int64_t length = launch->views[0].shape[1], first = block->first / length;
    const real *x = cs_block_data(launch, block, 3), *weight = OPERAND(4), *bias = OPERAND(5);
    real *y = cs_block_data(launch, block, 0);
    for (int64_t r = first; r < first + block->count / length; r++, x += length, y += length) {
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

static const cs_blockwise forward = {rows_of, NULL, normalize_block};

/* dx, dweight, dbias <- x, mean, scale, weight, dy */
static void differentiate_block(const cs_launch *launch, const cs_block *block) {
    int64_t length = launch->views[0].shape[1], first = block->first / length;
    const real *x = cs_block_data(launch, block, 3), *dy = cs_block_data(launch, block, 7);
    const real *means = OPERAND(4), *weight = OPERAND(6);
    real *dx = cs_block_data(launch, block, 0);
    real *dweight = (real *)launch->workspace + 2 * block->index * length,
         *dbias = dweight + length;
    memset(dweight, 0, 2 * length * sizeof(real));
    for (int64_t r = first; r < first + block->count / length;
         r++, x += length, dy += length, dx += length) {
        real mean = means ? means[r] : 0, scale = OPERAND(5)[r];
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
    return 2 * cs_blocks_per_set(rows_of(launch)) * launch->views[0].shape[1] * sizeof(real);
}

static void add_up_blocks(const cs_launch *launch) {
    enum { WIDTH = 512 };
    int64_t length = launch->views[0].shape[1], blocks = cs_blocks_per_set(rows_of(launch));
    for (int kind = 0; kind < 2 && OPERAND(1 + kind); kind++)
        for (int64_t start = 0; start < length; start += WIDTH) {
            const real *sums = (const real *)launch->workspace + kind * length + start;
            int64_t width = cs_min(WIDTH, length - start);
            double totals[WIDTH];
            for (int64_t i = 0; i < width; i++) totals[i] = 0;
            for (int64_t block = 0; block < blocks; block++, sums += 2 * length)
                for (int64_t i = 0; i < width; i++) totals[i] += sums[i];
            for (int64_t i = 0; i < width; i++) OPERAND(1 + kind)[start + i] = (real)totals[i];
        }
}

static const cs_blockwise gradient = {rows_of, NULL, differentiate_block, add_up_blocks};

const cs_kernel OF_REAL(layer_norm)[] = {
    {"layer_norm", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, CS_IN_BLOCKS(forward)},
    {"layer_norm_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_gradient,
     CS_IN_BLOCKS(gradient)},
    {"rms_norm", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, CS_IN_BLOCKS(forward)},
    {"rms_norm_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan_gradient, CS_IN_BLOCKS(gradient)},
    {0},
};
