/* Philox4x32-10, laid out as on the CPU so that a seed gives the same numbers.
 *
 * The state is [key, counter]. COUNTERS counters make a block of values, to which each gives the
 * places that lie a multiple of COUNTERS apart. */
constexpr int COUNTERS = 64;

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

/* What a uniform fill from this state would put at place `at`. */
template <class R>
DEVICE R uniform_at(const i64 *state, u64 at) {
    constexpr int each = 16 / sizeof(R);
    u32 words[4];
    philox(words, state[0], state[1] + at / (each * COUNTERS) * COUNTERS + at % COUNTERS);
    R value = 0; /* an index that is not constant would put the words in memory */
    UNROLLED_FOR (int k = 0; k < each; k++)
        if (k == at / COUNTERS % each) value = fraction<R>(words, k);
    return value;
}
