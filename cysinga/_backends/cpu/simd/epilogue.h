/* Elementwise work that a kernel does on each result before storing it. */
#ifndef CS_EPILOGUE_H
#define CS_EPILOGUE_H

#include "vector.h"

/* In order: add `addend`, apply ReLU, and give 0 wherever `mask` is not positive. The two tensors
 * have the output's layout. They are optional last operands of the launch. */
typedef struct {
    const real *addend, *mask;
    int relu;
} epilogue;

INLINE epilogue epilogue_of(const cs_launch *launch, int first_operand) {
    if (launch->operands <= first_operand) return (epilogue){0};
    const cs_view *views = launch->views + first_operand;
    return (epilogue){(const real *)views[0].data, (const real *)views[1].data,
                      (int)launch->ints[CS_RELU]};
}

INLINE int has_work(const epilogue *after) { return after->addend || after->mask || after->relu; }

INLINE void finish(const epilogue *after, real *out, int64_t offset, vec value, int64_t lanes) {
    if (after->addend) value += load_first(after->addend + offset, lanes);
    if (after->relu) value = keep(~(value <= 0), value);
    if (after->mask) value = keep(~(load_first(after->mask + offset, lanes) <= 0), value);
    store_first(out + offset, value, lanes);
}

#endif
