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

/* Treat denormal floats as zero on this thread, and in the tasks that it starts.
 * Returns the previous floating-point mode, for cs_set_float_mode. */
uint64_t cs_flush_denormals(void);
void cs_set_float_mode(uint64_t mode);

#endif
