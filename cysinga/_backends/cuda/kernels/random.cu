/* Random fills from Philox4x32-10, laid out as on the CPU so that a seed gives the same numbers.
 *
 * The state is [key, counter]. COUNTERS counters make a block of values, to which each gives the
 * places that lie a multiple of COUNTERS apart. */
// nvrtc: --fmad=false

constexpr int COUNTERS = 64;
constexpr int EACH = 16 / sizeof(T);

struct Draw {
    int is_gaussian;
    T first, second; /* low and high, the mean and the deviation, or the first and last integer */
};

DEVICE void philox(u32 (&w)[4], u64 key, u64 counter) {
    u32 low_key = (u32)key, high_key = (u32)(key >> 32);
    w[0] = (u32)counter, w[1] = (u32)(counter >> 32), w[2] = w[3] = 0;
    UNROLLED_FOR (int round = 0; round < 10; round++) {
        u64 from_a = (u64)w[0] * 0xD2511F53u, from_c = (u64)w[2] * 0xCD9E8D57u;
        w[0] = (u32)(from_c >> 32) ^ w[1] ^ low_key, w[1] = (u32)from_c;
        w[2] = (u32)(from_a >> 32) ^ w[3] ^ high_key, w[3] = (u32)from_a;
        low_key += 0x9E3779B9u, high_key += 0xBB67AE85u;
    }
}

DEVICE u64 long_word(const u32 (&w)[4], int k) { return (u64)w[k % 2] << 32 | w[2 + k % 2]; }

template <class R>
DEVICE R fraction(const u32 (&w)[4], int k) {
    if (sizeof(R) == 4) return (R)(int)(w[k] >> 8) * (R)0x1p-24;
    return (R)(i64)(long_word(w, k) >> 11) * (R)0x1p-53;
}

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
