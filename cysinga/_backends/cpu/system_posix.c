#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "system.h"

void *cs_allocate_aligned(size_t alignment, size_t bytes) {
    void *data;
    return posix_memalign(&data, alignment, bytes) ? NULL : data;
}

void cs_free_aligned(void *data) { free(data); }

void *cs_map_memory(size_t bytes) {
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (data == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    if (bytes >= 4 << 20) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
}

void cs_unmap_memory(void *data, size_t bytes) { munmap(data, bytes); }

int cs_start_thread(void *(*run)(void *), void *argument, size_t stack_bytes) {
    sigset_t all, previous;
    pthread_attr_t attributes;
    pthread_t thread;
    sigfillset(&all); /* signals belong to the interpreter's threads */
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    int error = pthread_create(&thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return !error;
}

void cs_yield(void) { sched_yield(); }

int64_t cs_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;

void cs_lock_sleepers(void) { pthread_mutex_lock(&sleep_lock); }
void cs_unlock_sleepers(void) { pthread_mutex_unlock(&sleep_lock); }
void cs_sleep_until_woken(void) { pthread_cond_wait(&wake_up, &sleep_lock); }
void cs_wake_sleepers(void) { pthread_cond_broadcast(&wake_up); }

static void renew_sleep_lock(void) {
    pthread_mutex_init(&sleep_lock, NULL);
    pthread_cond_init(&wake_up, NULL);
}

void cs_after_fork(void (*reset)(void)) {
    pthread_atfork(NULL, NULL, renew_sleep_lock);
    pthread_atfork(NULL, NULL, reset);
}

int64_t cs_cache_bytes(int level) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
    long bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
    if (bytes > 0) return bytes;
#endif
    return 0;
}

void *cs_find_function(const char *path, const char *name) {
    void *library = dlopen(path, RTLD_LAZY);
    return library ? dlsym(library, name) : NULL;
}
