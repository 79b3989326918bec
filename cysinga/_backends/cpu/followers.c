#include "followers.h"

#include <string.h>

#include "pool.h"

typedef struct {
    const cs_launch *launch;
    int64_t size, block_size, blocks; /* of one set */
} alone;

static void run_block_alone(void *data, int64_t index, int thread) {
    const alone *job = data;
    const cs_blockwise *steps = job->launch->table;
    int64_t first = index % job->blocks * job->block_size;
    cs_block block = {index, index / job->blocks * job->size + first,
                      cs_min(job->block_size, job->size - first)};
    steps->run(job->launch, &block);
}

void cs_run_blocks(cs_launch *launch) {
    const cs_blockwise *steps = launch->table;
    cs_rows shape = steps->rows(launch);
    alone job = {launch, shape.rows * shape.width, cs_block_rows(shape) * shape.width,
                 cs_blocks_per_set(shape)};
    if (steps->start) steps->start(launch);
    cs_parallel(launch->threads, shape.sets * job.blocks, run_block_alone, &job);
    if (steps->end) steps->end(launch);
}

/* The leader's treatment of denormals must not rub off on a follower, nor the other way round. */
static void use_float_mode(const cs_followers *all, const cs_follower *one) {
    cs_set_float_mode(all->float_mode);
    if (one->flushes_denormals) cs_flush_denormals();
}

static int64_t size_of_block(const cs_followers *all, int64_t index) {
    return cs_min(all->block_size, all->size - index * all->block_size);
}

static void follow(const cs_followers *all, int64_t index, int thread) {
    cs_block block = {index, index * all->block_size, size_of_block(all, index), NULL,
                      all->scratch + thread * all->scratch_stride};
    uint64_t leaders_mode = cs_flush_denormals();
    for (const cs_follower *one = all->list; one < all->list + all->count; one++) {
        use_float_mode(all, one);
        block.locals = one->locals;
        one->steps->run(one->launch, &block);
    }
    cs_set_float_mode(leaders_mode);
}

static void start_or_end(const cs_followers *all, int ends) {
    for (const cs_follower *one = all->list; one < all->list + all->count; one++) {
        void (*step)(const cs_launch *) = ends ? one->steps->end : one->steps->start;
        use_float_mode(all, one);
        if (step) step(one->launch);
    }
    cs_set_float_mode(all->float_mode);
}

void cs_start_followers(cs_followers *all) {
    all->float_mode = cs_flush_denormals();
    memset(all->finished, 0, cs_ceil_div(all->size, all->block_size) * sizeof(int64_t));
    start_or_end(all, 0);
}

void cs_report_finished(const cs_followers *all, const float *first, int64_t count, int thread) {
    int64_t at = first - all->output, end = at + count;
    for (int64_t index = at / all->block_size; at < end; index++) {
        int64_t part = cs_min(end, (index + 1) * all->block_size) - at;
        int64_t total = __atomic_add_fetch(all->finished + index, part, __ATOMIC_ACQ_REL);
        if (total == size_of_block(all, index)) follow(all, index, thread);
        at += part;
    }
}

static void follow_unreported(void *data, int64_t task, int thread) {
    const cs_followers *all = data;
    follow(all, all->finished[task], thread);
}

void cs_end_followers(cs_followers *all, int threads) {
    int64_t left = 0; /* their indices take the place of the counts */
    for (int64_t index = 0; index * all->block_size < all->size; index++)
        if (all->finished[index] < size_of_block(all, index)) all->finished[left++] = index;
    cs_parallel(threads, left, follow_unreported, all);
    start_or_end(all, 1);
}
