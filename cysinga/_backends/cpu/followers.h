/* Kernels that work a block of rows at a time, and so can follow another through memory: each
 * block passes through all of them as soon as it is made, while it is still in cache. */
#ifndef CS_FOLLOWERS_H
#define CS_FOLLOWERS_H

#include "cysinga/_launch.h"

/* Dense operands as [set][row][width]. A width of 0 means that any will do, and `rows` then counts
 * the elements. */
typedef struct {
    int64_t sets, rows, width;
} cs_rows;

/* It depends on the shape alone, since sums down the columns have a part for each block. */
static inline int64_t cs_block_rows(cs_rows shape) {
    enum { ELEMENTS = 1 << 14, MOST_ELEMENTS = 1 << 17, FEWEST_ROWS = 32, ENOUGH_BLOCKS = 64 };
    int64_t width = cs_max(shape.width, 1);
    int64_t rows = cs_max(FEWEST_ROWS, cs_round_up(ELEMENTS / width, 16));
    return cs_min(rows, cs_max(MOST_ELEMENTS / width, cs_ceil_div(shape.rows, ENOUGH_BLOCKS)));
}

static inline int64_t cs_blocks_per_set(cs_rows shape) {
    return cs_ceil_div(shape.rows, cs_block_rows(shape));
}

typedef struct {
    int64_t index, first, count; /* the last two in elements */
    const int64_t *locals; /* NULL, or for each operand CS_NOT_LOCAL or a place in `scratch` */
    char *scratch;
} cs_block;

/* A local operand is one that only followers use. It never exists whole. */
enum { CS_NOT_LOCAL = -1 };

static inline int cs_is_local(const cs_block *block, int operand) {
    return block->locals && block->locals[operand] != CS_NOT_LOCAL;
}

/* The block of a dense operand, or NULL if that was left out. */
static inline void *cs_block_data(const cs_launch *launch, const cs_block *block, int operand) {
    const cs_view *view = &launch->views[operand];
    if (operand >= launch->operands || !view->data) return NULL;
    if (cs_is_local(block, operand)) return block->scratch + block->locals[operand];
    return view->data + block->first * cs_itemsize(view->dtype);
}

/* `run` touches only its own block of the dense operands, and lets the first output be any of the
 * inputs. `start` and `end`, which may be NULL, touch none of those. */
typedef struct {
    cs_rows (*rows)(const cs_launch *); /* with no sets, if it cannot work in blocks */
    void (*start)(const cs_launch *);
    void (*run)(const cs_launch *, const cs_block *);
    void (*end)(const cs_launch *);
} cs_blockwise;

/* Runs such a kernel on its own. Its cs_blockwise is the launch's table. */
void cs_run_blocks(cs_launch *launch);

typedef struct {
    const cs_blockwise *steps;
    const cs_launch *launch;
    const int64_t *locals;
    int flushes_denormals;
} cs_follower;

enum { CS_MOST_FOLLOWERS = 12, CS_MOST_COLD = 2 };

typedef struct cs_followers {
    int count;
    cs_follower list[CS_MOST_FOLLOWERS];
    int64_t size, block_size; /* in elements */
    /* The leader's output; and tensors like it that the followers will find outside the cache, and
     * that the leader may therefore fetch while it computes. */
    const float *output, *cold[CS_MOST_COLD];
    int64_t *finished; /* elements of each block */
    char *scratch;
    int64_t scratch_stride; /* from one thread's to the next */
    uint64_t float_mode;
} cs_followers;

void cs_start_followers(cs_followers *followers);

/* A leader may say that some of its output is final, once for each element. */
void cs_report_finished(const cs_followers *followers, const float *first, int64_t count,
                        int thread);

/* Runs the blocks that were not reported. */
void cs_end_followers(cs_followers *followers, int threads);

#endif
