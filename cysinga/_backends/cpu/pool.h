/* One small, fork-safe thread pool. */
#ifndef CS_POOL_H
#define CS_POOL_H

#include <stdint.h>

enum { CS_MAX_THREADS = 256 };

typedef void (*cs_task)(void *job, int64_t index, int thread);

/* Call task(job, index, thread) for each index below `count`, with thread < `threads`.
 * Which thread gets an index varies, so no result may depend on it. While the pool is busy, or
 * from inside a task, everything runs on the calling thread, as thread 0. */
void cs_parallel(int threads, int64_t count, cs_task task, void *job);

/* Another library's OpenMP runtime, by its GOMP_parallel and omp_get_thread_num. */
typedef struct {
    void (*parallel)(void (*member)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int threads;
} cs_team;

/* Run the calling thread's jobs on that team, in place of the pool's workers, until `parallel` is
 * NULL. Two sets of workers would each spin on the cores that the other needs. */
void cs_use_team(cs_team team);

/* Treat denormal floats as zero on this thread, and in the tasks that it starts.
 * Returns the previous floating-point mode, for cs_set_float_mode. */
uint64_t cs_flush_denormals(void);
void cs_set_float_mode(uint64_t mode);

#endif
