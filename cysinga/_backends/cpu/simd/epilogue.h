/* Elementwise work that a kernel does on each result before storing it. */
#ifndef CS_EPILOGUE_H
#define CS_EPILOGUE_H

#include "vector.h"

enum { CLAMP = 2 };

/* In order: add `addend`, apply ReLU or a clamp, and give 0 wherever `mask` is not positive. The
 * two tensors have the output's layout. They are optional last operands of the launch. */
typedef struct {
    const real *addend, *mask;
    int relu;                      /* or CLAMP, between the launch's first two reals */
    const cs_followers *followers; /* or NULL. A kernel may tell them what it has finished */
    real low, high;
} epilogue;

INLINE epilogue epilogue_of(const cs_launch *launch, int first_operand) {
    if (launch->operands <= first_operand) return (epilogue){.followers = launch->followers};
    const cs_view *views = launch->views + first_operand;
    return (epilogue){(const real *)views[0].data, (const real *)views[1].data,
                      (int)launch->ints[CS_RELU],  launch->followers,
                      (real)launch->reals[0],      (real)launch->reals[1]};
}

INLINE int has_work(const epilogue *after) { return after->addend || after->mask || after->relu; }

/* A NaN passes, and a zero keeps its sign. */
INLINE vec clamped(vec value, real low, real high) {
    value = pick(value < low, splat(low), value);
    return pick(value > high, splat(high), value);
}

/* The tensors that will be touched wherever `out` is written, for fetching ahead. */
enum { MOST_ALONGSIDE = 3 + CS_MOST_COLD };

INLINE int list_alongside(const real **to, const epilogue *after, const real *out) {
    int count = 0;
    to[count++] = out;
    if (after->addend && after->addend != out) to[count++] = after->addend;
    if (after->mask && after->mask != out) to[count++] = after->mask;
    for (int n = 0; after->followers && n < CS_MOST_COLD && after->followers->cold[n]; n++)
        to[count++] = (const real *)after->followers->cold[n] +
                      (out - (const real *)after->followers->output);
    return count;
}

INLINE vec where_positive(vec test, vec value) { return keep(~(test <= 0), value); }

INLINE void finish(const epilogue *after, real *out, int64_t offset, vec value, int64_t lanes) {
    if (after->addend) value += load_first(after->addend + offset, lanes);
    if (after->relu)
        value = after->relu == CLAMP ? clamped(value, after->low, after->high)
                                     : where_positive(value, value);
    if (after->mask) value = where_positive(load_first(after->mask + offset, lanes), value);
    store_first(out + offset, value, lanes);
}

#endif
