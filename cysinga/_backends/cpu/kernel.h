/* What the CPU device expects of a kernel, and what each instruction-set variant provides. */
#ifndef CS_KERNEL_H
#define CS_KERNEL_H

#include "cysinga/_launch.h"
#include "followers.h"
#include "pool.h"

enum { CS_ANY_DTYPE = -1, CS_DECLINE = -1 };
enum { CS_FLUSHES_DENORMALS = 1, CS_CALLS_BLAS = 2 };

/* Several kernels may share a name. The first that accepts a launch runs it.
 *
 * A signature has a letter for the dtype of each operand, outputs first: T for that of the first
 * output, i for the integer as wide as T, b for bool, c and l for int8 and int64, f and d for
 * float32 and float64, and * if this and the rest may have any. Operands past its end are T, and so
 * all are if it is NULL. */
typedef struct {
    const char *name;
    int dtype; /* of the first output */
    int flags;
    int64_t (*plan)(const cs_launch *); /* workspace in bytes, or CS_DECLINE. NULL needs none */
    void (*run)(cs_launch *);
    const void *table;
    const char *signature;
    const cs_blockwise *blockwise; /* or NULL, if it cannot follow another kernel */
} cs_kernel;

/* The fields from `run` on, for a kernel that always works in blocks. */
#define CS_IN_BLOCKS(steps) cs_run_blocks, &steps, NULL, &steps

static inline int cs_takes_dtypes(const cs_kernel *kernel, const cs_launch *launch) {
    static const char fixed[128] = {
        ['b'] = CS_BOOL, ['c'] = CS_INT8, ['l'] = CS_INT64, ['f'] = CS_FLOAT32, ['d'] = CS_FLOAT64};
    const char *letters = kernel->signature ? kernel->signature : "";
    int own = launch->views[0].dtype, integer = own == CS_FLOAT32 ? CS_INT32 : CS_INT64;
    for (int n = 0; n < launch->operands && *letters != '*'; n++) {
        int letter = *letters ? *letters++ : 'T';
        int wanted = letter == 'T' ? own : letter == 'i' ? integer : fixed[letter];
        if (launch->views[n].data && launch->views[n].dtype != wanted) return 0;
    }
    return kernel->dtype == CS_ANY_DTYPE || kernel->dtype == own;
}

/* `count` adjacent elements; operands[0] is the output, which may also be an input. */
typedef void (*cs_loop)(int64_t count, char *const *operands);

/* One row of the elementwise table: a loop for each dtype that it computes in. */
typedef struct {
    const char *name;
    int gives_bool;
    cs_loop loops[CS_DTYPES];
} cs_row;

enum { CS_SUM, CS_PROD, CS_MIN, CS_MAX, CS_SUM_ABS, CS_SUM_SQUARES, CS_FIND, CS_REDUCTIONS };

/* Floats accumulate in `real`; integers, and the positions that CS_FIND looks for, in `integer`. */
typedef union {
    double real;
    int64_t integer;
} cs_total;

/* CS_SUM_SQUARES measures from `centre`, and CS_FIND looks for it (or a NaN), counting positions
 * from `first`. */
typedef struct {
    void (*row)(cs_total *total, const void *x, int64_t count, const void *centre, int64_t first);
    void (*columns)(cs_total *totals, const void *x, int64_t rows, int64_t row_stride,
                    int64_t columns, const void *centres, int64_t first);
} cs_reducer;

typedef struct {
    const char *name;
    const cs_row *rows;                /* ends with a NULL name */
    const cs_kernel *const *kernels;   /* lists that end with a NULL name; ends with NULL */
    const cs_loop *const *casts;       /* [to][from] */
    const cs_reducer *const *reducers; /* [dtype][reduction], NULL for some dtypes */
    /* to[r][c] = from[c][r], for four-byte elements */
    void (*transpose)(void *to, int64_t to_stride, const void *from, int64_t from_stride,
                      int64_t rows, int64_t columns);
} cs_variant;

typedef struct {
    int64_t first_cache, second_cache; /* in bytes, of one core */
    int has_vnni;
    int adds_beside_products; /* integer additions have pipes of their own, as from Zen 3 on */
} cs_processor;

extern cs_processor cs_cpu;

/* A launch's precision: whether float32 products may round their operands to 16-bit integers. The
 * last is for tests, on processors where that is never quicker. */
enum { CS_FLOAT32_PRODUCTS, CS_INT16_IF_QUICKER, CS_INT16_ALWAYS };

/* The variants in this build that this processor can run, the default last; NULL past it. */
const cs_variant *cs_runnable_variant(int index);

/* Lays buffers out in a workspace. With no memory yet, it only adds up their sizes. */
typedef struct {
    char *memory;
    int64_t used;
} cs_arena;

static inline void *cs_take(cs_arena *arena, int64_t bytes) {
    int64_t start = arena->used;
    arena->used += cs_round_up(bytes, 64);
    return arena->memory ? arena->memory + start : NULL;
}

/* A buffer for each thread. A prefetcher that has followed a stride to the end of an array runs on
 * for dozens more, and takes cache lines from any thread that is writing there. So the buffers
 * have margins, which nothing touches. */
typedef struct {
    char *first;
    int64_t stride;
} cs_scratch;

enum { CS_WIDEST_MARGIN = 512 << 10 };

static inline cs_scratch cs_take_scratch(cs_arena *arena, int64_t threads, int64_t bytes) {
    bytes = cs_round_up(bytes, 64);
    int64_t margin = threads > 1 ? cs_min(bytes, CS_WIDEST_MARGIN) : 0;
    cs_take(arena, margin);
    return (cs_scratch){cs_take(arena, threads * (bytes + margin)), bytes + margin};
}

static inline void *cs_scratch_of(cs_scratch scratch, int thread) {
    return scratch.first + thread * scratch.stride;
}

/* The ints of a convolution or pooling launch. */
enum {
    CS_STRIDE_H,
    CS_STRIDE_W,
    CS_PAD_H,
    CS_PAD_W,
    CS_DILATION_H,
    CS_DILATION_W,
    CS_GROUPS,
    CS_ALGORITHMS,
    CS_RELU,
    CS_WINDOW_H = CS_DILATION_H,
    CS_WINDOW_W,
    CS_COUNT_PADDING
};

/* The bits of CS_ALGORITHMS: which fast convolutions a launch allows. */
enum { CS_DIRECT = 1, CS_WINOGRAD = 2 };

#endif
