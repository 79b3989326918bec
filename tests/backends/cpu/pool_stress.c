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

/* A stand-in for an OpenMP runtime, whose own ordering ThreadSanitizer would not see. */
typedef struct {
    void (*member)(void *), *data;
    int number;
} seat;

static _Thread_local int own_number;
static int thread_number(void) { return own_number; }

static void *take_seat(void *taken) {
    seat *own = taken;
    own_number = own->number;
    own->member(own->data);
    return NULL;
}

static void parallel(void (*member)(void *), void *data, unsigned threads, unsigned flags) {
    pthread_t members[MOST_THREADS];
    seat seats[MOST_THREADS];
    for (unsigned n = 1; n < threads; n++) {
        seats[n] = (seat){member, data, (int)n};
        pthread_create(&members[n], NULL, take_seat, &seats[n]);
    }
    member(data);
    for (unsigned n = 1; n < threads; n++) pthread_join(members[n], NULL);
}

static void *call(void *number) {
    unsigned seed = (unsigned)(intptr_t)number;
    for (int round = 0; round < ROUNDS; round++) {
        /* Teams both smaller and larger than the job asks for. */
        cs_use_team((cs_team){round % 5 ? NULL : parallel, thread_number, 1 + round % MOST_THREADS});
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
