/* Random fills. The operands are a contiguous output and the int64 state [key, counter], which
 * advances. */
#include "philox.h"

enum { BLOCKS_PER_TASK = 32 };
enum { UNIFORM, GAUSSIAN, INTEGERS };

typedef struct {
    const cs_launch *launch;
    uint64_t key, counter;
    int kind;
    int64_t size;
} job;

static void make_uniform(real *out, const uint32_t *words, real low, real high) {
    real below_high = nextafter(high, low);
    INDEPENDENT_FOR (int i = 0; i < BLOCK; i++) {
        /* In halves, since the width of the range may itself be too large for a real. */
        real value = 2 * (low / 2 + fraction(words, i) * (high / 2 - low / 2));
        out[i] = value < high ? value : below_high;
    }
}

/* Box and Muller's method. */
static void make_gaussian(real *out, const uint32_t *words, real mean, real deviation) {
    INDEPENDENT_FOR (int i = 0; i < BLOCK / 2; i++) {
        real radius = deviation * sqrt(-2 * log(1 - fraction(words, i)));
        real angle = (real)6.283185307179586 * fraction(words, BLOCK / 2 + i);
        out[i] = mean + radius * (sizeof(real) == 4 ? near_cos((float)angle) : cos(angle));
        out[BLOCK / 2 + i] =
            mean + radius * (sizeof(real) == 4 ? near_sin((float)angle) : sin(angle));
    }
}

/* From `low` to `last` inclusive. Only the double build runs this, as only its BLOCK fits. */
static void make_integers(int64_t *out, const uint32_t *words, int64_t low, int64_t last) {
    unsigned __int128 count = (unsigned __int128)((uint64_t)last - (uint64_t)low) + 1;
    for (int i = 0; i < WORDS / 2; i++)
        out[i] = (int64_t)((uint64_t)low + (uint64_t)(long_word(words, i) * count >> 64));
}

static void fill_blocks(void *data, int64_t task, int thread) {
    const job *fill = data;
    const cs_launch *launch = fill->launch;
    uint32_t words[WORDS];
    union {
        real reals[BLOCK];
        int64_t integers[WORDS / 2];
    } values;
    int64_t end = cs_min((task + 1) * BLOCKS_PER_TASK, cs_ceil_div(fill->size, BLOCK));
    for (int64_t block = task * BLOCKS_PER_TASK; block < end; block++) {
        draw_words(words, fill->key, fill->counter + block * COUNTERS);
        if (fill->kind == UNIFORM)
            make_uniform(values.reals, words, (real)launch->reals[0], (real)launch->reals[1]);
        else if (fill->kind == GAUSSIAN)
            make_gaussian(values.reals, words, (real)launch->reals[0], (real)launch->reals[1]);
        else
            make_integers(values.integers, words, launch->ints[0], launch->ints[1]);
        memcpy(launch->views[0].data + block * sizeof values, &values,
               cs_min(BLOCK, fill->size - block * BLOCK) * sizeof(real));
    }
}

static void run(cs_launch *launch) {
    uint64_t *state = (uint64_t *)launch->views[1].data;
    job fill = {launch, state[0], 0, *(const int *)launch->table, cs_size(&launch->views[0])};
    int64_t blocks = cs_ceil_div(fill.size, BLOCK);
    /* Atomic, so that two Python threads never draw the same numbers. */
    fill.counter = __atomic_fetch_add(&state[1], blocks * COUNTERS, __ATOMIC_RELAXED);
    cs_parallel(launch->threads, cs_ceil_div(blocks, BLOCKS_PER_TASK), fill_blocks, &fill);
}

const cs_kernel OF_REAL(random)[] = {
    {"uniform", REAL_DTYPE, 0, NULL, run, &(const int){UNIFORM}, "Tl"},   /* reals: low, high */
    {"gaussian", REAL_DTYPE, 0, NULL, run, &(const int){GAUSSIAN}, "Tl"}, /* reals: mean, std */
#ifdef CS_DOUBLE
    {"integers", CS_INT64, 0, NULL, run, &(const int){INTEGERS}}, /* ints: first, last */
#endif
    {0},
};
