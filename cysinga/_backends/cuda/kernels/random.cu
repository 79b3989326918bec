/* Random fills. */
// nvrtc: --fmad=false
#include "philox.cuh"

constexpr int EACH = 16 / sizeof(T);

struct Draw {
    int is_gaussian;
    T first, second; /* low and high, the mean and the deviation, or the first and last integer */
};

template <class R>
DEVICE R value_of(const u32 (&w)[4], int k, bool is_gaussian, R first, R second) {
    if constexpr (!is_float<R>) {
        u64 count = (u64)second - (u64)first + 1, word = long_word(w, k);
        return (u64)first + (count ? __umul64hi(word, count) : word);
    } else if (is_gaussian) {
        R radius = second * sqrt(-2 * log(1 - fraction<R>(w, k % (EACH / 2))));
        R angle = (R)6.283185307179586 * fraction<R>(w, EACH / 2 + k % (EACH / 2));
        return first + radius * (k < EACH / 2 ? cos(angle) : sin(angle));
    } else {
        R value = 2 * fma(fraction<R>(w, k), second / 2 - first / 2, first / 2);
        return value < second ? value : nextafter(second, first);
    }
}

KERNEL(256)
fill_random(i64 size, i64 counters, const Draw draw, T *out, const i64 *state) {
    FOR_EACH (i, counters) {
        u32 words[4];
        philox(words, state[0], state[1] + i);
        UNROLLED_FOR (int k = 0; k < EACH; k++) {
            i64 at = (i / COUNTERS * EACH + k) * COUNTERS + i % COUNTERS;
            if (at < size) out[at] = value_of(words, k, draw.is_gaussian, draw.first, draw.second);
        }
    }
}

KERNEL(1)
advance(i64 counters, i64 *state) { state[1] += counters; }
