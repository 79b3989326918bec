/* The CUDA thread model on one CPU thread. Each CUDA thread is a fiber, which runs until it ends or
 * has to wait. Their order turns round at every block and barrier, so a missing barrier shows. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct Index {
    unsigned x, y, z;
};
extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
}

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
/* ucontext makes a system call at each switch, which is some forty times slower. */
typedef void *Context;
extern "C" void switch_context(Context *from, Context *to);
asm(".text\nswitch_context:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");

static void make_context(Context *context, char *stack, size_t size, void (*start)()) {
    void **top = (void **)(stack + size) - 2;
    *top = (void *)start;
    *context = top - 6;
}
#else
#include <ucontext.h>
typedef ucontext_t Context;
static void switch_context(Context *from, Context *to) { swapcontext(from, to); }

static void make_context(Context *context, char *stack, size_t size, void (*start)()) {
    getcontext(context);
    context->uc_stack = {stack, 0, size};
    makecontext(context, start, 0);
}
#endif

enum { MOST_THREADS = 1024, WARP = 32, STACK = 64 << 10 };
enum State { UNSTARTED, READY, AT_BARRIER, AT_SHUFFLE, ENDED };
const uint64_t ON_DEVICE = 1ULL << 60; /* makes an address one that the host cannot use */

static Context scheduler, contexts[MOST_THREADS];
static State states[MOST_THREADS];
typedef unsigned Offer[8];
static Offer offered[MOST_THREADS], exchanged[MOST_THREADS];
alignas(64) static char stacks[MOST_THREADS][STACK + 64];
static void (*kernel)(void **);
static void **arguments;
static const char *failure;
static int direction = 1;

static void wait_as(State state) {
    states[threadIdx.x] = state;
    switch_context(&contexts[threadIdx.x], &scheduler);
}

static void fail(const char *why) {
    failure = why;
    wait_as(ENDED);
}

/* A thread that never waits hands its fiber to the next, which spares most kernels any switch. */
static void run_threads() {
    for (;;) {
        states[threadIdx.x] = READY;
        kernel(arguments);
        unsigned next = threadIdx.x + direction;
        if (next >= blockDim.x || states[next] != UNSTARTED) wait_as(ENDED);
        states[threadIdx.x] = ENDED;
        threadIdx.x = next;
    }
}

extern "C" void emulate_barrier() { wait_as(AT_BARRIER); }

extern "C" const Offer *emulate_exchange(unsigned mask, const void *own, unsigned size) {
    if (mask != 0xffffffffu) fail("only whole warps can shuffle here");
    memcpy(offered[threadIdx.x], own, size);
    wait_as(AT_SHUFFLE);
    return exchanged + threadIdx.x / WARP * WARP;
}

enum { MOST_SHARED = 227 << 10, FENCE = 1024, MOST_COPIES = 128 };
alignas(128) static unsigned char shared[MOST_SHARED + FENCE];
static unsigned shared_size;

extern "C" unsigned char *dynamic_shared_memory() { return shared; }

/* An asynchronous copy spoils its target at once, and arrives only when it is waited for. */
static struct Queue {
    struct {
        void *to;
        unsigned char bytes[16];
        unsigned group;
    } copies[MOST_COPIES];
    unsigned issued, done, groups;
} queues[MOST_THREADS];

extern "C" void emulate_copy(void *to, const void *from, bool exists) {
    Queue &queue = queues[threadIdx.x];
    if (((uintptr_t)to | (exists ? (uintptr_t)from : 0)) % 16) fail("a copy is misaligned");
    if ((uintptr_t)to - (uintptr_t)shared >= shared_size) fail("a copy misses the shared memory");
    if (queue.issued - queue.done == MOST_COPIES) fail("too many copies are under way");
    auto &copy = queue.copies[queue.issued++ % MOST_COPIES] = {to, {}, queue.groups};
    if (exists) memcpy(copy.bytes, from, 16);
    memset(to, 0xFF, 16);
}

extern "C" void emulate_commit() { queues[threadIdx.x].groups++; }

extern "C" void emulate_wait(unsigned groups_left) {
    for (Queue &queue = queues[threadIdx.x]; queue.done < queue.issued; queue.done++) {
        auto &copy = queue.copies[queue.done % MOST_COPIES];
        if (copy.group + groups_left >= queue.groups) break;
        memcpy(copy.to, copy.bytes, 16);
    }
}

extern "C" void *emulate_pointer(const void *address) {
    if (address && (uint64_t)address >> 56 != ON_DEVICE >> 56) fail("a pointer is the host's");
    return (void *)((uint64_t)address & ~ON_DEVICE);
}

static unsigned count(State state, unsigned first, unsigned end) {
    unsigned found = 0;
    for (unsigned thread = first; thread < end; thread++) found += states[thread] == state;
    return found;
}

static bool release_waiting() {
    bool released = false;
    for (unsigned first = 0; first + WARP <= blockDim.x; first += WARP) {
        if (count(AT_SHUFFLE, first, first + WARP) != WARP) continue;
        for (unsigned thread = first; thread < first + WARP; thread++) states[thread] = READY;
        memcpy(exchanged + first, offered + first, WARP * sizeof(Offer));
        released = true;
    }
    if (released || count(AT_BARRIER, 0, blockDim.x) != blockDim.x) return released;
    for (unsigned thread = 0; thread < blockDim.x; thread++) states[thread] = READY;
    direction = -direction;
    return true;
}

static void run_block() {
    for (unsigned thread = 0; thread < blockDim.x; thread++)
        states[thread] = UNSTARTED, queues[thread].issued = queues[thread].done = 0,
        queues[thread].groups = 0;
    memset(shared, 0xFF, shared_size + (shared_size ? FENCE : 0));
    direction = -direction;
    do {
        for (unsigned turn = 0; turn < blockDim.x && !failure; turn++) {
            unsigned thread = direction > 0 ? turn : blockDim.x - 1 - turn;
            if (states[thread] > READY) continue;
            if (states[thread] == UNSTARTED)
                make_context(&contexts[thread], stacks[thread], sizeof *stacks, run_threads);
            threadIdx.x = thread;
            switch_context(&scheduler, &contexts[thread]);
        }
    } while (!failure && release_waiting());
    if (!failure && count(ENDED, 0, blockDim.x) != blockDim.x)
        failure = "some threads wait at a barrier or a shuffle that the others do not reach";
    for (unsigned at = 0; shared_size && at < FENCE; at++)
        if (shared[shared_size + at] != 0xFF) failure = "a block wrote past its shared memory";
}

/* Returns what went wrong, or NULL. Blocks run last first, as nothing may depend on their order. */
extern "C" const char *emulate_launch(void (*run)(void **), void (*spoil)(), void **bytes,
                                      unsigned x, unsigned y, unsigned z, unsigned threads,
                                      unsigned shared_bytes) {
    shared_size = shared_bytes;
    kernel = run, arguments = bytes, failure = NULL;
    gridDim = {x, y, z}, blockDim = {threads, 1, 1};
    for (blockIdx.z = z; blockIdx.z--;)
        for (blockIdx.y = y; blockIdx.y--;)
            for (blockIdx.x = x; blockIdx.x-- && !failure;) spoil(), run_block();
    return failure;
}
