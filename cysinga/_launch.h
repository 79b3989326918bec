/* A launch as plain data: all that a device needs in order to run one kernel. */
#ifndef CS_LAUNCH_H
#define CS_LAUNCH_H

#include <stddef.h>
#include <stdint.h>

#include "cs_dtypes.h" /* the build writes it from _dtypes.py */

enum { CS_MAX_DIMS = 16, CS_MAX_OPERANDS = 12, CS_MAX_INTS = 16, CS_MAX_REALS = 8 };

/* The `ndim` of an optional operand that was left out. */
enum { CS_ABSENT = -1 };

typedef struct {
    char *data; /* NULL for a number, which is then held in `integer` or `real` */
    int dtype, ndim;
    int64_t integer;
    double real;
    int64_t shape[CS_MAX_DIMS];
    int64_t strides[CS_MAX_DIMS]; /* in elements */
} cs_view;

typedef struct {
    int outputs, operands; /* the first `outputs` of the operands are written */
    int64_t ints[CS_MAX_INTS];
    double reals[CS_MAX_REALS];

    /* Filled in by the device. */
    int threads, precision;
    char *workspace;
    const void *table; /* for a driver that serves many kernels: which one this is */
    const struct cs_followers
        *followers; /* on the CPU, kernels that wait for the output, or NULL */

    /* Set by a kernel that meets a value it cannot use, such as an index out of range. */
    int faulted;
    int64_t fault_value;

    cs_view views[CS_MAX_OPERANDS];
} cs_launch;

static inline int64_t cs_itemsize(int dtype) { return cs_itemsizes[dtype]; }
static inline int cs_is_float(int dtype) { return cs_kinds[dtype] == 'f'; }
static inline int cs_is_integer(int dtype) { return cs_kinds[dtype] == 'i'; }
static inline int cs_compute_dtype(int dtype) { return cs_compute_dtypes[dtype]; }
static inline int cs_promote(int a, int b) { return cs_promotions[a][b]; }

static inline int64_t cs_size(const cs_view *view) {
    int64_t size = view->ndim != CS_ABSENT;
    for (int axis = 0; axis < view->ndim; axis++) size *= view->shape[axis];
    return size;
}

static inline int64_t cs_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t cs_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t cs_abs(int64_t a) { return a < 0 ? -a : a; }
static inline int64_t cs_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t cs_round_up(int64_t a, int64_t b) { return cs_ceil_div(a, b) * b; }

#endif
