/* Softmax, and the losses and metrics of classification. Every operand is contiguous. */
#include "scalar_math.h"

extern const cs_reducer OF_REAL(reducers)[];

enum { BLOCK = 2048, COLUMNS = 1024, SHORT_ROW = 12, LONG_ROW = 256 };

INLINE real reduce_row(int kind, const real *x, int64_t count) {
    cs_total total = {.real = kind == CS_MAX ? -INFINITY : 0};
    if (count > SHORT_ROW) {
        OF_REAL(reducers)[kind].row(&total, x, count, x, 0);
        return (real)total.real;
    }
    /* A NaN that is missed here still reaches the sum of the exponentials. */
    real result = x[0];
    for (int64_t i = 1; i < count; i++)
        result = kind == CS_SUM ? result + x[i] : x[i] > result ? x[i] : result;
    return result;
}

static void exponentiate(real *out, const real *x, int64_t count, real largest) {
    INDEPENDENT_FOR (int64_t i = 0; i < count; i++) out[i] = falling_exp(x[i] - largest);
}

/* out = (x - shift) * scale + offset. `out` may be `x`. */
INLINE void map_row(real *out, const real *x, int64_t count, real shift, real scale, real offset) {
    for (int64_t i = 0; i < count; i += LANES)
        store_first(out + i, (load_first(x + i, count - i) - shift) * scale + offset, count - i);
}

/* out = exp(x - row maximum). Short rows share one loop of exponentials, to fill the vectors. */
static void shifted_exponentials(real *out, const real *x, int64_t rows, int64_t length,
                                 real *maxima, real *sums) {
    for (int64_t r = 0; r < rows; r++) {
        maxima[r] = reduce_row(CS_MAX, x + r * length, length);
        if (length < LONG_ROW)
            map_row(out + r * length, x + r * length, length, maxima[r], 1, 0);
        else
            exponentiate(out + r * length, x + r * length, length, maxima[r]);
    }
    if (length < LONG_ROW) exponentiate(out, out, rows * length, 0);
    for (int64_t r = 0; r < rows; r++) sums[r] = reduce_row(CS_SUM, out + r * length, length);
}

INLINE int64_t rows_per_block(int64_t length) { return cs_max(1, BLOCK / length); }

static void softmax_rows(const cs_launch *launch, int64_t block) {
    int64_t length = launch->views[0].shape[1], first = block * rows_per_block(length);
    int64_t rows = cs_min(rows_per_block(length), launch->views[0].shape[0] - first);
    real *out = (real *)launch->views[0].data + first * length, maxima[BLOCK], sums[BLOCK];
    const real *x = (const real *)launch->views[1].data + first * length;
    shifted_exponentials(out, x, rows, length, maxima, sums);
    if (launch->ints[0]) {
        INDEPENDENT_FOR (int64_t r = 0; r < rows; r++) sums[r] = log(sums[r]);
        for (int64_t r = 0; r < rows; r++)
            map_row(out + r * length, x + r * length, length, maxima[r], 1, -sums[r]);
    } else {
        for (int64_t r = 0; r < rows; r++)
            map_row(out + r * length, out + r * length, length, 0, 1 / sums[r], 0);
    }
}

/* Wide blocks read memory in long runs, but there must be one for each thread. */
INLINE int64_t columns_per_block(const cs_launch *launch) {
    const int64_t *shape = launch->views[0].shape;
    int64_t blocks = cs_max(cs_ceil_div(shape[2], COLUMNS), cs_ceil_div(launch->threads, shape[0]));
    return cs_round_up(cs_ceil_div(shape[2], blocks), 64);
}

static void softmax_columns(const cs_launch *launch, int64_t block) {
    int64_t length = launch->views[0].shape[1], stride = launch->views[0].shape[2];
    int64_t width = columns_per_block(launch);
    int64_t blocks = cs_ceil_div(stride, width), first = block % blocks * width;
    int64_t columns = cs_min(width, stride - first);
    int64_t start = block / blocks * length * stride + first;
    real *out = (real *)launch->views[0].data + start, maxima[COLUMNS], scales[COLUMNS];
    const real *x = (const real *)launch->views[1].data + start;
    double sums[COLUMNS];
    int logarithm = (int)launch->ints[0];
    memcpy(maxima, x, columns * sizeof(real));
    memset(sums, 0, columns * sizeof(double));
    for (int64_t i = stride; i < length * stride; i += stride)
        for (int64_t c = 0; c < columns; c++)
            maxima[c] = x[i + c] > maxima[c] ? x[i + c] : maxima[c];
    for (int64_t i = 0; i < length * stride; i += stride) {
        INDEPENDENT_FOR (int64_t c = 0; c < columns; c++)
            out[i + c] = falling_exp(x[i + c] - maxima[c]);
        for (int64_t c = 0; c < columns; c++) sums[c] += out[i + c];
    }
    for (int64_t c = 0; c < columns; c++)
        scales[c] = logarithm ? log((real)sums[c]) : 1 / (real)sums[c];
    /* From the end, where the cache is still warm. */
    for (int64_t i = (length - 1) * stride; i >= 0; i -= stride) {
        if (logarithm)
            INDEPENDENT_FOR (int64_t c = 0; c < columns; c++)
                out[i + c] = x[i + c] - maxima[c] - scales[c];
        else
            INDEPENDENT_FOR (int64_t c = 0; c < columns; c++) out[i + c] *= scales[c];
    }
}

static void softmax_block(void *data, int64_t block, int thread) {
    const cs_launch *launch = data;
    (launch->views[0].shape[2] == 1 ? softmax_rows : softmax_columns)(launch, block);
}

INLINE int threads_for(const cs_launch *launch, const cs_view *scores) {
    return cs_size(scores) > TASK_ELEMENTS ? launch->threads : 1;
}

/* y <- x, both (outer, length, inner), along the middle axis. ints: whether to give logarithms. */
static void run_softmax(cs_launch *launch) {
    const int64_t *shape = launch->views[0].shape;
    int64_t blocks = shape[2] == 1 ? cs_ceil_div(shape[0], rows_per_block(shape[1]))
                                   : shape[0] * cs_ceil_div(shape[2], columns_per_block(launch));
    cs_parallel(threads_for(launch, launch->views), blocks, softmax_block, launch);
}

/* The last two operands are scores (rows, classes) and int64 labels. Faults on a bad label. */
static int labels_are_valid(cs_launch *launch) {
    const cs_view *scores = &launch->views[launch->operands - 2];
    const int64_t *labels = (const int64_t *)scores[1].data;
    for (int64_t r = 0; r < scores->shape[0] && !launch->faulted; r++) {
        launch->faulted = labels[r] < 0 || labels[r] >= scores->shape[1];
        launch->fault_value = labels[r];
    }
    return !launch->faulted;
}

static void cross_entropy_block(void *data, int64_t block, int thread) {
    const cs_launch *launch = data;
    int64_t classes = launch->views[2].shape[1], first = block * rows_per_block(classes);
    int64_t rows = cs_min(rows_per_block(classes), launch->views[2].shape[0] - first);
    real *losses = (real *)launch->views[0].data + first, maxima[BLOCK], sums[BLOCK];
    real *dlogits = (real *)launch->views[1].data + first * classes;
    const real *x = (const real *)launch->views[2].data + first * classes;
    const int64_t *labels = (const int64_t *)launch->views[3].data + first;
    shifted_exponentials(dlogits, x, rows, classes, maxima, sums);
    INDEPENDENT_FOR (int64_t r = 0; r < rows; r++) losses[r] = log(sums[r]);
    for (int64_t r = 0; r < rows; r++) {
        losses[r] += maxima[r] - x[r * classes + labels[r]];
        map_row(dlogits + r * classes, dlogits + r * classes, classes, 0, 1 / sums[r], 0);
    }
    for (int64_t r = 0; r < rows; r++) dlogits[r * classes + labels[r]] -= 1;
}

/* each row's loss, and its gradient by the logits <- logits, labels */
static void run_cross_entropy(cs_launch *launch) {
    const cs_view *logits = &launch->views[2];
    if (!labels_are_valid(launch)) return;
    int64_t blocks = cs_ceil_div(logits->shape[0], rows_per_block(logits->shape[1]));
    cs_parallel(threads_for(launch, logits), blocks, cross_entropy_block, launch);
}

/* 1 or 0 for each row <- scores, labels. ints: k. Of equal scores, the first ranks higher. */
static void run_top_k_hits(cs_launch *launch) {
    if (!labels_are_valid(launch)) return;
    int64_t classes = launch->views[1].shape[1];
    const real *x = (const real *)launch->views[1].data;
    const int64_t *labels = (const int64_t *)launch->views[2].data;
    for (int64_t r = 0; r < launch->views[1].shape[0]; r++, x += classes) {
        int64_t ahead = 0, label = labels[r];
        int has_nan = 0;
        for (int64_t c = 0; c < classes; c++) {
            ahead += (x[c] > x[label]) | ((x[c] == x[label]) & (c < label));
            has_nan |= x[c] != x[c];
        }
        ((real *)launch->views[0].data)[r] = ahead < launch->ints[0] && !has_nan;
    }
}

const cs_kernel OF_REAL(softmax)[] = {
    {"softmax", REAL_DTYPE, 0, NULL, run_softmax, NULL},
    {"softmax_cross_entropy", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_cross_entropy, NULL,
     "TTTl"},
    {"top_k_hits", REAL_DTYPE, 0, NULL, run_top_k_hits, NULL, "TTl"},
    {0},
};
