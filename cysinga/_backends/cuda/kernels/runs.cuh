/* Runs of neighbouring elements of type T, and the elementwise work that may finish a result.
 *
 * A kernel's body is a template, for runs of WIDE where the addresses allow it and otherwise of 1.
 * The two give the same bits. */

constexpr int WIDE = Pack<T>::WIDTH;

template <int N, class Item = T>
struct alignas(N * sizeof(Item)) Run {
    Item at[N];
};

template <int N, class Item>
DEVICE Run<N, Item> read(const Item *from) {
    return *(const Run<N, Item> *)from;
}

template <int N, class Item>
DEVICE void write(Item *to, const Run<N, Item> &run) {
    *(Run<N, Item> *)to = run;
}

template <int N>
DEVICE void add_to(Run<N> &total, const Run<N> &term) {
    UNROLLED_FOR (int e = 0; e < N; e++) total.at[e] += term.at[e];
}

template <class... Item>
DEVICE bool fit_packs(const Item *...pointers) {
    return (fits_pack(pointers) && ...);
}

/* Takes the quickest axis off an index, and returns the position along it. */
DEVICE int peel(i64 &index, const Divisor &length) {
    i64 rest = index >> 31 ? index / length.value : quotient((u32)index, length);
    int position = index - rest * length.value;
    index = rest;
    return position;
}

/* In order: add `addend`, apply ReLU, and give 0 wherever `mask` is not positive. The two have the
 * output's layout, and either may be the output's own memory. */
struct Epilogue {
    const T *addend;
    bool relu;
    const T *mask;
};

/* `value` must not be a bare product, which the compiler could fuse with the addition. */
template <int N>
DEVICE Run<N> finished(Run<N> value, const Epilogue &after, i64 at) {
    if (after.addend) add_to(value, read<N>(after.addend + at));
    UNROLLED_FOR (int e = 0; e < N; e++)
        if (after.relu && value.at[e] <= 0) value.at[e] = 0;
    if (after.mask) {
        Run<N> mask = read<N>(after.mask + at);
        UNROLLED_FOR (int e = 0; e < N; e++)
            if (mask.at[e] <= 0) value.at[e] = 0;
    }
    return value;
}
