#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <stdlib.h>
#include <windows.h>

#include <psapi.h> /* after windows.h, whose types it uses */

#include "system.h"

void *cs_allocate_aligned(size_t alignment, size_t bytes) {
    return _aligned_malloc(bytes, alignment);
}

void cs_free_aligned(void *data) { _aligned_free(data); }

void *cs_map_memory(size_t bytes) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void cs_unmap_memory(void *data, size_t bytes) { VirtualFree(data, 0, MEM_RELEASE); }

/* On 64-bit Windows the two kinds of function are called alike. */
int cs_start_thread(void *(*run)(void *), void *argument, size_t stack_bytes) {
    uintptr_t thread = _beginthreadex(NULL, (unsigned)stack_bytes, (_beginthreadex_proc_type)run,
                                      argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread) CloseHandle((HANDLE)thread);
    return thread != 0;
}

void cs_yield(void) { SwitchToThread(); }

int64_t cs_nanoseconds(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    return (int64_t)(now.QuadPart * (1e9 / frequency.QuadPart));
}

static SRWLOCK sleep_lock = SRWLOCK_INIT;
static CONDITION_VARIABLE wake_up = CONDITION_VARIABLE_INIT;

void cs_lock_sleepers(void) { AcquireSRWLockExclusive(&sleep_lock); }
void cs_unlock_sleepers(void) { ReleaseSRWLockExclusive(&sleep_lock); }
void cs_sleep_until_woken(void) { SleepConditionVariableSRW(&wake_up, &sleep_lock, INFINITE, 0); }
void cs_wake_sleepers(void) { WakeAllConditionVariable(&wake_up); }

void cs_after_fork(void (*reset)(void)) {}

/* Where the cores differ, the first is one of the quick ones. */
int64_t cs_cache_bytes(int level) {
    DWORD length = 0;
    int64_t bytes = 0;
    GetLogicalProcessorInformation(NULL, &length);
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION *parts = malloc(length);
    if (parts && GetLogicalProcessorInformation(parts, &length))
        for (DWORD n = 0; n < length / sizeof *parts && !bytes; n++)
            if (parts[n].Relationship == RelationCache && parts[n].Cache.Level == level &&
                parts[n].Cache.Type != CacheInstruction)
                bytes = parts[n].Cache.Size;
    free(parts);
    return bytes;
}

/* GetProcAddress does not look among a library's dependencies, so every loaded one is asked. */
void *cs_find_function(const char *path, const char *name) {
    enum { MOST = 4096 };
    HMODULE libraries[MOST];
    DWORD length = 0;
    EnumProcessModules(GetCurrentProcess(), libraries, sizeof libraries, &length);
    for (DWORD n = 0; n < length / sizeof *libraries && n < MOST; n++) {
        FARPROC found = GetProcAddress(libraries[n], name);
        if (found) return (void *)found;
    }
    return NULL;
}
