#include "pool.h"

#include <stdatomic.h>
#include <string.h>

#include "system.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define FLUSH_BITS 0x8040u /* flush-to-zero and denormals-are-zero */
static uint64_t float_mode(void) { return _mm_getcsr(); }
void cs_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static void relax(void) { _mm_pause(); }
#elif defined(__aarch64__)
#define FLUSH_BITS (1u << 24)
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void cs_set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("yield"); }
#else
#define FLUSH_BITS 0u
static uint64_t float_mode(void) { return 0; }
void cs_set_float_mode(uint64_t mode) { (void)mode; }
static void relax(void) {}
#endif

uint64_t cs_flush_denormals(void) {
    uint64_t mode = float_mode();
    cs_set_float_mode(mode | FLUSH_BITS);
    return mode;
}

/* Long enough to span the Python between two kernels, short enough to leave an idle core idle. */
enum { SPIN_NANOSECONDS = 500000, SPINS_PER_YIELD = 256, STACK_BYTES = 2 << 20 };

/* `entry` holds OPEN while workers may join the job, plus the number that are inside it. The
 * caller never waits for a worker that has not joined, so a sleeping or descheduled one costs
 * nothing. */
enum { OPEN = 1 << 30 };

/* Each thread starts on its own share, which keeps the same data on the same core from one kernel
 * to the next, and then helps with the others. */
typedef struct {
    _Alignas(64) atomic_llong next;
    int64_t end;
} share;

static struct {
    _Alignas(64) atomic_uint generation;
    _Alignas(64) atomic_int entry;
    _Alignas(64) atomic_int busy;
    atomic_int sleepers;
    int workers;

    int threads;
    cs_task task;
    void *job;
    uint64_t float_mode;
    share shares[CS_MAX_THREADS];
} pool;

static _Thread_local cs_team team;
static int is_forked;

static void run_shares(int thread) {
    for (int turn = 0; turn < pool.threads; turn++) {
        share *part = &pool.shares[(thread + turn) % pool.threads];
        int64_t index;
        while ((index = atomic_fetch_add_explicit(&part->next, 1, memory_order_relaxed)) <
               part->end)
            pool.task(pool.job, index, thread);
    }
}

static void await_next_job(unsigned seen) {
    int64_t deadline = cs_nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
            if (atomic_load(&pool.generation) != seen) return;
            relax();
        }
        cs_yield();
    } while (cs_nanoseconds() < deadline);

    cs_lock_sleepers();
    atomic_fetch_add(&pool.sleepers, 1);
    while (atomic_load(&pool.generation) == seen) cs_sleep_until_woken();
    atomic_fetch_sub(&pool.sleepers, 1);
    cs_unlock_sleepers();
}

static int join_job(void) {
    int entry = atomic_load(&pool.entry);
    while (entry & OPEN)
        if (atomic_compare_exchange_weak(&pool.entry, &entry, entry + 1)) return 1;
    return 0;
}

static void *work(void *number) {
    int thread = (int)(intptr_t)number;
    for (;;) {
        unsigned seen = atomic_load(&pool.generation);
        if (join_job()) {
            if (thread < pool.threads) {
                cs_set_float_mode(pool.float_mode);
                run_shares(thread);
            }
            atomic_fetch_sub(&pool.entry, 1);
        }
        await_next_job(seen);
    }
    return NULL;
}

/* A forked child has none of the workers, and may have copied the pool in the middle of a job. */
static void forget_workers(void) {
    memset(&pool, 0, sizeof pool);
    is_forked = 1;
    team.parallel = NULL;
}

__attribute__((constructor)) static void watch_for_forks(void) { cs_after_fork(forget_workers); }

/* If the system refuses a thread, the others take its share. */
static void hire_workers(int count) {
    while (pool.workers < count &&
           cs_start_thread(work, (void *)(intptr_t)(pool.workers + 1), STACK_BYTES))
        pool.workers++;
}

/* OpenMP's threads do not survive a fork, and it would wait for them. */
void cs_use_team(cs_team wanted) {
    if (!is_forked) team = wanted;
}

static void work_in_team(void *callers_team) {
    int thread = ((const cs_team *)callers_team)->thread_number();
    if (thread >= pool.threads) return;
    uint64_t mode = float_mode();
    cs_set_float_mode(pool.float_mode);
    run_shares(thread);
    cs_set_float_mode(mode);
}

static void run_with_workers(void) {
    hire_workers(pool.threads - 1);
    atomic_store(&pool.entry, OPEN);
    atomic_fetch_add(&pool.generation, 1);
    if (atomic_load(&pool.sleepers)) {
        cs_lock_sleepers();
        cs_wake_sleepers();
        cs_unlock_sleepers();
    }

    run_shares(0);

    atomic_fetch_and(&pool.entry, ~OPEN);
    for (int spin = 1; atomic_load(&pool.entry); spin++) {
        relax();
        if (spin % SPINS_PER_YIELD == 0) cs_yield();
    }
}

void cs_parallel(int threads, int64_t count, cs_task task, void *job) {
    if (threads > count) threads = (int)count;
    if (threads <= 1 || atomic_exchange(&pool.busy, 1)) {
        for (int64_t index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    pool.threads = threads;
    pool.task = task;
    pool.job = job;
    pool.float_mode = float_mode();
    for (int thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&pool.shares[thread].next, count * thread / threads,
                              memory_order_relaxed);
        pool.shares[thread].end = count * (thread + 1) / threads;
    }
    /* Always the whole team: a smaller one would end its spare threads. */
    if (team.parallel) team.parallel(work_in_team, &team, (unsigned)team.threads, 0);
    else run_with_workers();
    atomic_store(&pool.busy, 0);
}
