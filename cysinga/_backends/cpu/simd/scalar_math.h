/* Math functions without branches or tables, so that the compiler can vectorise loops over them.
 *
 * The polynomials are Chebyshev fits. Names follow <tgmath.h>: the argument's type picks the
 * function, and one that is not defined here goes to the C library. */
#ifndef CS_SCALAR_MATH_H
#define CS_SCALAR_MATH_H

#include <float.h>
#include <tgmath.h>

#include "vector.h"

#define T float
#define BITS int32_t
#define TYPED(name) name##_float
#define BY_TYPE(single, double_) (single)
#define EXP_TERMS 0.000198910805f, 0.00139337307f, 0.00833331084f, 0.0416664642f, 0.166666667f, 0.5f
#define LOG_TERMS 0.295821589f, 0.399887318f, 0.666666852f
#define ERF_TERMS                                                                                  \
    7.87587506e-05f, -0.000801686429f, 0.00518908742f, -0.026854212f, 0.112835947f, -0.376126267f, \
        0.128379166f
#define ERF_TAIL_TERMS                                                                 \
    1.63715141e-06f, -3.29608314e-05f, 0.000320239566f, -0.00205430096f, 0.010077808f, \
        -0.0415757404f, -0.843104742f, -2.6389677f, -1.84960551f
#include "scalar_math_typed.h"

#define T double
#define BITS int64_t
#define TYPED(name) name##_double
#define BY_TYPE(single, double_) (double_)
#define EXP_TERMS                                                                                  \
    2.09147553258932e-09, 2.5105312729622103e-08, 2.755727347871858e-07, 2.755725517000089e-06,    \
        2.480158732567746e-05, 0.0001984126987500228, 0.0013888888888883711, 0.008333333333326084, \
        0.04166666666666667, 0.1666666666666667, 0.5
#define LOG_TERMS                                                                      \
    0.14619343453512615, 0.15331487235865734, 0.18182896183483085, 0.2222221103781659, \
        0.28571428626570206, 0.3999999999989819, 0.666666666666667
#define ERF_TERMS                                                                 \
    5.957176147748911e-11, -1.1372848856791674e-09, 1.4659775274047436e-08,       \
        -1.6350312701054695e-07, 1.6461000484121368e-06, -1.4925595266831182e-05, \
        0.0001205533111164271, -0.000854832698083379, 0.0052239776248180145,      \
        -0.026866170645076792, 0.11283791670954879, -0.3761263890318375, 0.1283791670955126
#define ERF_TAIL_TERMS                                                                            \
    3.381355142042904e-09, 1.2755818949624478e-06, 2.0135111426447427e-06, -8.00978093907608e-06, \
        -1.2845780030775907e-05, 6.406279226046039e-05, 4.525434558991009e-05,                    \
        -0.0005970624964924544, 0.0007077464666941425, 0.004269136356961225,                      \
        -0.024392499318915004, 0.07166583719747308, -0.15011593650077898, 0.24560380171233487,    \
        -0.3262335600430372, 0.17900115118138996
#include "scalar_math_typed.h"

/* sin(x + turns * pi / 2), for |x| < 1e6. */
INLINE float shifted_sine(float x, int32_t turns) {
    double nearest = nearest_double(x * 0.6366197723675814);
    float r = (float)((x - nearest * 1.5707963267341256) - nearest * 6.077100506506192e-11);
    float z = r * r;
    int32_t quadrant = (int32_t)nearest + turns;
    float sine = r * (z * (((2.72483648e-06f * z - 0.000198400747f) * z + 0.00833333185f) * z -
                           0.166666667f)) +
                 r;
    float cosine =
        1 + z * (((2.44620746e-05f * z - 0.00138875759f) * z + 0.0416666504f) * z - 0.5f);
    float result = quadrant & 1 ? cosine : x == 0 ? x : sine;
    return quadrant & 2 ? -result : result;
}

INLINE float near_sin(float x) { return shifted_sine(x, 0); }
INLINE float near_cos(float x) { return shifted_sine(x, 1); }

/* For a positive, finite base. Working in double keeps the result within an ulp. */
INLINE float positive_pow(float base, float exponent) {
    return (float)exp_double(exponent * log_double(base));
}

/* The standard normal distribution function, under CUDA's name for it. In float, the tail is the
 * bell curve times a fitted polynomial: one exponential, which GELU's gradient shares. */
INLINE float normcdf_float(float x) {
    const float terms[] = {-0.0887131644f, 0.329484661f, -0.246388649f, 0.263139351f,
                           0.0332868318f,  0.110191107f, 0.0989998893f};
    float u = 4 / (4 + fabsf(x)),
          tail = falling_exp_float(x * x * -0.5f) * u * horner_float(u, terms, 7);
    return x < 0 ? tail : 1 - tail;
}
INLINE double normcdf_double(double x) { return (1 + erf_double(x * 0.7071067811865476)) / 2; }

#define BY_ARGUMENT(name, x) _Generic((x), float: name##_float, default: name##_double)
#undef exp
#undef expm1
#undef log
#undef log1p
#undef tanh
#undef erf
#define exp(x) BY_ARGUMENT(exp, x)(x)
#define falling_exp(x) BY_ARGUMENT(falling_exp, x)(x)
#define expm1(x) BY_ARGUMENT(expm1, x)(x)
#define log(x) BY_ARGUMENT(log, x)(x)
#define log1p(x) BY_ARGUMENT(log1p, x)(x)
#define tanh(x) BY_ARGUMENT(tanh, x)(x)
#define erf(x) BY_ARGUMENT(erf, x)(x)
#define normcdf(x) BY_ARGUMENT(normcdf, x)(x)
#define sigmoid(x) BY_ARGUMENT(sigmoid, x)(x)
#define floor_divide(a, b) BY_ARGUMENT(floor_divide, a)(a, b)
#define floor_remainder(a, b) BY_ARGUMENT(floor_remainder, a)(a, b)

/* Negative exponents round toward zero, and overflow wraps. */
INLINE int64_t integer_pow(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    uint64_t result = 1, square = (uint64_t)base;
    for (; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) result *= square;
    return (int64_t)result;
}

#endif
