/* All that the C code asks of the operating system: system_posix.c or system_windows.c has it. */
#ifndef CS_SYSTEM_H
#define CS_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

/* Each returns NULL if there is no memory. Mapped memory can go back to the system. */
void *cs_allocate_aligned(size_t alignment, size_t bytes);
void cs_free_aligned(void *data);
void *cs_map_memory(size_t bytes);
void cs_unmap_memory(void *data, size_t bytes);

/* A thread that nobody joins, and that takes no signals. Returns 0 if the system refuses it. */
int cs_start_thread(void *(*run)(void *), void *argument, size_t stack_bytes);
void cs_yield(void);
int64_t cs_nanoseconds(void);

/* One lock, with one condition variable, for threads to sleep on. */
void cs_lock_sleepers(void);
void cs_unlock_sleepers(void);
void cs_sleep_until_woken(void); /* with the lock held. It may return early */
void cs_wake_sleepers(void);

/* Call `reset` in the child of each fork, which finds that lock as new. Takes one function. */
void cs_after_fork(void (*reset)(void));

/* The bytes in a core's data cache of level 1 or 2, or 0 if the system does not tell. */
int64_t cs_cache_bytes(int level);

/* A function of a library that the loaded one at `path` depends on, or NULL. */
void *cs_find_function(const char *path, const char *name);

#endif
