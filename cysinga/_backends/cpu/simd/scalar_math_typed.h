/* The body of scalar_math.h, included once for float and once for double. */

#define FRACTION_BITS BY_TYPE(23, 52)
#define EXPONENT_BIAS BY_TYPE(127, 1023)
/* Adding this rounds a small number to an integer, and leaves it in the low bits. */
#define ROUNDER BY_TYPE(0x1.8p23f, 0x1.8p52)
/* log(2) in two parts, the first short enough that its multiples are exact. */
#define LN2_HIGH BY_TYPE(0.693359375f, 0x1.62e42feep-1)
#define LN2_LOW BY_TYPE(-2.12194440e-4f, 1.9082149292705877e-10)

#ifndef POLYNOMIAL
#define POLYNOMIAL(x, ...) \
    TYPED(horner)(x, (const T[]){__VA_ARGS__}, sizeof((const T[]){__VA_ARGS__}) / sizeof(T))
#endif

INLINE T TYPED(horner)(T x, const T *terms, int count) {
    T sum = terms[0];
    UNROLLED_FOR (int i = 1; i < count; i++) sum = sum * x + terms[i];
    return sum;
}

INLINE BITS TYPED(bits_of)(T x) {
    return (union {
               T x;
               BITS bits;
           }){.x = x}
        .bits;
}
INLINE T TYPED(from_bits)(BITS bits) {
    return (union {
               T x;
               BITS bits;
           }){.bits = bits}
        .x;
}
INLINE T TYPED(nearest)(T x) { return (x + ROUNDER) - ROUNDER; }

INLINE T TYPED(two_to)(T whole) {
    BITS exponent = TYPED(bits_of)(whole + (ROUNDER + EXPONENT_BIAS)) & (2 * EXPONENT_BIAS + 1);
    return TYPED(from_bits)(exponent << FRACTION_BITS);
}

/* Returns q such that exp(x) = 2^n (1 + q). A NaN passes through the clamp. */
INLINE T TYPED(split_exp)(T x, T lowest, T *n) {
    x = lowest > x ? lowest : x;
    *n = TYPED(nearest)(x * (T)1.4426950408889634);
    T r = (x - *n * LN2_HIGH) - *n * LN2_LOW;
    return r + r * r * POLYNOMIAL(r, EXP_TERMS);
}

INLINE T TYPED(capped)(T x) { return BY_TYPE(89.0f, 710.0) < x ? BY_TYPE(89.0f, 710.0) : x; }

INLINE T TYPED(exp)(T x) {
    T n, q = TYPED(split_exp)(TYPED(capped)(x), BY_TYPE(-105.0f, -746.0), &n);
    T half = TYPED(nearest)(n * (T)0.5); /* in two steps, to reach the denormals and infinity */
    return (1 + q) * TYPED(two_to)(half) * TYPED(two_to)(n - half);
}

/* For x <= 0. It cannot overflow, so a fixed second step is enough to reach the denormals. */
INLINE T TYPED(falling_exp)(T x) {
    T n, q = TYPED(split_exp)(x, BY_TYPE(-105.0f, -746.0), &n), scale = TYPED(two_to)(n + 64);
    return (q * scale + scale) * (T)0x1p-64;
}

INLINE T TYPED(expm1)(T x) {
    T n, q = TYPED(split_exp)(TYPED(capped)(x), -40, &n), half = TYPED(two_to)(n - 1);
    return n == 0 ? (x == 0 ? x : q) : 2 * (half * q + (half - (T)0.5));
}

INLINE T TYPED(log)(T x) {
    const BITS fraction = ((BITS)1 << FRACTION_BITS) - 1;
    const BITS root_half = TYPED(bits_of)((T)0.7071067811865476);
    const T smallest = BY_TYPE(FLT_MIN, DBL_MIN);
    /* x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2 */
    BITS bits = TYPED(bits_of)(x * (x < smallest ? (T)0x1p60 : 1));
    bits += TYPED(bits_of)(1) - root_half;
    BITS exponent = (BITS)(BY_TYPE((uint32_t)bits, (uint64_t)bits) >> FRACTION_BITS);
    T n = TYPED(from_bits)(exponent | TYPED(bits_of)(ROUNDER)) - (ROUNDER + EXPONENT_BIAS);
    n -= x < smallest ? (T)60 : 0;
    T f = TYPED(from_bits)((bits & fraction) + root_half) - 1;
    /* log(1 + f) = 2 atanh(s) = f - s (f - tail) */
    T s = f / (2 + f), tail = s * s * POLYNOMIAL(s * s, LOG_TERMS);
    T result = n * LN2_HIGH + (f - (s * (f - tail) - n * LN2_LOW));
    result = x < (T)INFINITY ? result : x;
    result = x == 0 ? (T)-INFINITY : result;
    return x < 0 ? (T)NAN : result;
}

INLINE T TYPED(log1p)(T x) {
    T sum = 1 + x, lost = (x - (sum - 1)) / sum;
    T result = TYPED(log)(sum) + (lost == lost ? lost : 0);
    return x == 0 ? x : result;
}

INLINE T TYPED(tanh)(T x) {
    T size = fabs(x), grown = TYPED(expm1)(2 * (20 < size ? 20 : size));
    return copysign(grown / (grown + 2), x);
}

INLINE T TYPED(sigmoid)(T x) {
    T small = TYPED(falling_exp)(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

INLINE T TYPED(erf)(T x) {
    const T saturated = BY_TYPE(4.0f, 6.0);
    T size = fabs(x), far = saturated < size ? saturated : size;
    T inner = size + size * POLYNOMIAL(size * size, ERF_TERMS);
    T erfc =
        BY_TYPE(TYPED(falling_exp)(POLYNOMIAL(far - 1, ERF_TAIL_TERMS)),
                TYPED(falling_exp)(-far * far) * POLYNOMIAL((far - 3) / (far + 3), ERF_TAIL_TERMS));
    return copysign(size < 1 ? inner : 1 - erfc, x);
}

/* Python's % and //: the remainder takes the divisor's sign, and the two agree exactly. */
static inline T TYPED(floor_remainder)(T a, T b) {
    T rest = fmod(a, b);
    return rest == 0 ? copysign((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline T TYPED(floor_divide)(T a, T b) {
    if (b == 0) return a / b;
    T rest = fmod(a, b), quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0) return copysign((T)0, a / b);
    T whole = floor(quotient);
    return whole + (quotient - whole > (T)0.5);
}

#undef T
#undef BITS
#undef TYPED
#undef BY_TYPE
#undef EXP_TERMS
#undef LOG_TERMS
#undef ERF_TERMS
#undef ERF_TAIL_TERMS
