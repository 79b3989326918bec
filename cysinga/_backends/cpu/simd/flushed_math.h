/* Shorter forms of the math functions, for kernels that flush denormals anyway. */
#ifndef CS_FLUSHED_MATH_H
#define CS_FLUSHED_MATH_H

#include "scalar_math.h"

/* For x <= 87. Results below the normal numbers are 0. */
INLINE real flushed_exp(real x) {
#ifdef CS_DOUBLE
    return exp(x);
#else
    float n, q = split_exp_float(x, -88, &n), scale = two_to_float(n);
    return q * scale + scale;
#endif
}

INLINE real flushed_sigmoid(real x) {
    return sizeof(real) == 8 ? sigmoid(x) : 1 / (1 + flushed_exp(87 < -x ? 87 : -x));
}

#endif
