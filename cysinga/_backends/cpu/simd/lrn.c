/* Local response normalisation: y = x * s^-beta, with s = k + alpha / size * (sum of nearby x^2).
 *
 * The operands are dense and channels-last. A block of pixels is spread out with zeros between
 * them, so that the window can slide along the whole block with no case for the edges. */
#include "scalar_math.h"

enum { BLOCK_ELEMENTS = 1024, BUFFERS = 3 };

typedef struct {
    real *out;
    const real *x, *dy; /* dy is NULL going forward */
    int64_t pixels, channels;
    int64_t before, after; /* the window's reach */
    int64_t gap, pitch, block, blocks_per_task, buffer_size;
    real scale, beta, k;
    cs_scratch scratch;
} job;

static int64_t lay_out(job *lrn, const cs_launch *launch) {
    int64_t size = launch->ints[0], channels = launch->views[0].shape[1];
    *lrn = (job){
        .out = (real *)launch->views[0].data,
        .x = (const real *)launch->views[1].data,
        .dy = launch->operands > 2 ? (const real *)launch->views[2].data : NULL,
        .pixels = cs_size(&launch->views[0]) / channels,
        .channels = channels,
        .before = cs_min(size / 2, channels),
        .after = cs_min((size - 1) / 2, channels),
        .scale = (real)(launch->reals[0] / size),
        .beta = (real)launch->reals[1],
        .k = (real)launch->reals[2],
    };
    lrn->gap = lrn->before;
    lrn->pitch = channels + lrn->gap;
    lrn->block = cs_max(1, BLOCK_ELEMENTS / lrn->pitch);
    lrn->blocks_per_task = cs_ceil_div(TASK_ELEMENTS, lrn->block * lrn->pitch);
    lrn->buffer_size = cs_round_up(lrn->block * lrn->pitch + 2 * lrn->gap + 2 * LANES, 32);
    cs_arena arena = {launch->workspace};
    lrn->scratch =
        cs_take_scratch(&arena, launch->threads, BUFFERS * lrn->buffer_size * sizeof(real));
    return arena.used;
}

INLINE void window_sums(real *sums, const real *terms, int64_t count, int64_t before, int64_t after,
                        real scale, real offset) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec sum = load(terms + i - before);
        for (int64_t j = 1 - before; j <= after; j++) sum += load(terms + i + j);
        store(sums + i, offset + scale * sum);
    }
}

INLINE vec inverse_fourth_root(vec s) {
#if defined(__AVX512F__) && !defined(CS_DOUBLE)
    /* One of Newton's steps brings the estimate within an ulp. At 0 and infinity it is exact. */
    vec root = _mm512_rsqrt14_ps(_mm512_rcp14_ps(_mm512_rsqrt14_ps(s))), square = root * root;
    vec error = 1 - s * square * square;
    return pick(error == error, root + root * 0.25f * error, root);
#else
    return 1 / square_root(square_root(s));
#endif
}

/* powers = s^-beta and, if `for_gradient`, s becomes s^(-beta - 1). */
INLINE void take_powers(real *powers, real *s, int64_t count, real beta, int for_gradient) {
    if (beta == (real)0.75) {
        for (int64_t i = 0; i < count; i += LANES) {
            vec root = inverse_fourth_root(load(s + i)), power = root * root * root;
            store(powers + i, power);
            if (for_gradient) store(s + i, power * power * root);
        }
    } else {
        INDEPENDENT_FOR (int64_t i = 0; i < count; i++) {
            powers[i] = exp(-beta * log(s[i]));
            if (for_gradient) s[i] = powers[i] / s[i];
        }
    }
}

/* Runs the statement on each vector: at `i` in the operands, and at `j` in the buffers. */
#define EACH_VECTOR(...)                                                                          \
    for (int64_t p = 0; p < pixels; p++)                                                          \
        for (int64_t lanes = lrn.channels, i = (first + p) * lanes, j = p * lrn.pitch; lanes > 0; \
             lanes -= LANES, i += LANES, j += LANES) {                                            \
            vec x = load_first(lrn.x + i, lanes);                                                 \
            __VA_ARGS__;                                                                          \
        }

static void run_blocks(void *data, int64_t task, int thread) {
    const job lrn = *(const job *)data;
    real *terms = cs_scratch_of(lrn.scratch, thread);
    real *sums = terms + lrn.buffer_size, *powers = sums + lrn.buffer_size;
    memset(terms, 0, BUFFERS * lrn.buffer_size * sizeof(real));
    terms += lrn.gap;
    int64_t span = lrn.blocks_per_task * lrn.block, end = cs_min((task + 1) * span, lrn.pixels);
    for (int64_t first = task * span; first < end; first += lrn.block) {
        int64_t pixels = cs_min(lrn.block, end - first);
        int64_t count = cs_round_up(pixels * lrn.pitch, LANES);
        EACH_VECTOR(store_first(terms + j, x * x, lanes));
        window_sums(sums, terms, count, lrn.before, lrn.after, lrn.scale, lrn.k);
        if (!lrn.dy) {
            take_powers(powers, sums, count, lrn.beta, 0);
            EACH_VECTOR(store_first(lrn.out + i, x * load(powers + j), lanes));
            continue;
        }
        take_powers(powers, sums, count, lrn.beta, 1);
        EACH_VECTOR(
            store_first(terms + j, load_first(lrn.dy + i, lanes) * x * load(sums + j), lanes));
        window_sums(sums, terms, count, lrn.after, lrn.before, -2 * lrn.beta * lrn.scale, 0);
        EACH_VECTOR(vec direct = load_first(lrn.dy + i, lanes) * load(powers + j);
                    store_first(lrn.out + i, direct + x * load(sums + j), lanes));
    }
}

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

static void run(cs_launch *launch) {
    job lrn;
    lay_out(&lrn, launch);
    int64_t tasks = cs_ceil_div(lrn.pixels, lrn.blocks_per_task * lrn.block);
    cs_parallel(launch->threads, tasks, run_blocks, &lrn);
}

/* ints: size. reals: alpha, beta, k. */
const cs_kernel OF_REAL(lrn)[] = {
    {"lrn", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL},          /* y <- x */
    {"lrn_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL}, /* dx <- x, dy */
    {0},
};
