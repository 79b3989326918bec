/* The thread pool under ThreadSanitizer: `make test-tsan`. Tasks write plain memory, so any gap in
 * the pool's ordering shows as a race. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cysinga/_backends/cpu/pool.h"

enum { CALLERS = 3, ROUNDS = 4000, MOST_THREADS = 6, MOST_TASKS = 50, INNER_TASKS = 3 };

typedef struct {
    int threads, nests;
    int runs[MOST_TASKS];          /* by task */
    int64_t scratch[MOST_THREADS]; /* by thread, as a kernel's workspace is */
} job;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(1);
}

static void run_job(int threads, int count, int nests);

static void task(void *data, int64_t index, int thread) {
    job *work = data;
    require(thread < work->threads, "a thread's number is below the count asked for");
    work->runs[index]++;
    work->scratch[thread] += index;
    if (work->nests) run_job(2, INNER_TASKS, 0);
    if (index % 16 == 0) sched_yield(); /* lets workers join, even on one core */
}

static void run_job(int threads, int count, int nests) {
    job work = {threads, nests};
    cs_parallel(threads, count, task, &work);
    int64_t total = 0;
    for (int thread = 0; thread < threads; thread++) total += work.scratch[thread];
    for (int index = 0; index < MOST_TASKS; index++)
        require(work.runs[index] == (index < count), "each task runs once");
    require(total == count * (count - 1) / 2, "the caller sees all that the tasks wrote");
}

static void *call(void *number) {
    unsigned seed = (unsigned)(intptr_t)number;
    for (int round = 0; round < ROUNDS; round++) {
        run_job(1 + rand_r(&seed) % MOST_THREADS, rand_r(&seed) % (MOST_TASKS + 1), round % 7 == 0);
        if (round % 100 == 0) usleep(2000); /* long enough for the workers to fall asleep */
    }
    return NULL;
}

int main(void) {
    call(NULL);
    pthread_t callers[CALLERS];
    for (intptr_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)(i + 1));
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    puts("the pool passed");
}
