/* Runs of neighbouring elements, and the elementwise work that may finish a result.
 *
 * Kernels compute in T. Activations are stored as Item, which is T or a float of 16 bits.
 * A kernel's body is a template, for runs of WIDE where the addresses allow it and otherwise of 1.
 * The two give the same bits. */

constexpr int WIDE = Pack<Item>::WIDTH;

template <int N, class Of = T>
struct alignas(N * sizeof(Of) < 16 ? N * sizeof(Of) : 16) Run {
    Of at[N];
};

/* A run as it lies in memory. A thread need not wait for a load until it asks for an element. */
template <int N, class Of, bool IN_PAIRS = is_half<Of> && (N > 1)>
struct Stored {
    Run<N, Of> items;
    __device__ T operator[](int e) const { return items.at[e]; }
    __device__ void set(const Run<N> &run) {
        UNROLLED_FOR (int e = 0; e < N; e++) items.at[e] = run.at[e];
    }
};

template <int N, class Of>
struct Stored<N, Of, true> {
    Run<N / 2, u32> pairs;
    __device__ T operator[](int e) const { return Of::of_pair(pairs.at[e / 2], e % 2); }
    __device__ void set(const Run<N> &run) {
        UNROLLED_FOR (int e = 0; e < N; e += 2)
            pairs.at[e / 2] = Of::pair(run.at[e], run.at[e + 1]);
    }
};

template <int N, class Of>
DEVICE Stored<N, Of> fetch(const Of *from) {
    return *(const Stored<N, Of> *)from;
}

/* For the kernels whose bits depend on N, which therefore cannot follow the addresses. */
template <int N, bool IS_ALIGNED, class Of>
DEVICE Stored<N, Of> fetch(const Of *from) {
    if constexpr (IS_ALIGNED) return fetch<N>(from);
    Run<N> run;
    Stored<N, Of> stored;
    UNROLLED_FOR (int e = 0; e < N; e++) run.at[e] = from[e];
    stored.set(run);
    return stored;
}

template <int N, class Of>
DEVICE Run<N> widened(const Stored<N, Of> &stored) {
    Run<N> run;
    UNROLLED_FOR (int e = 0; e < N; e++) run.at[e] = stored[e];
    return run;
}

template <int N, class Of>
DEVICE Run<N> read(const Of *from) {
    return widened(fetch<N>(from));
}

template <int N, class Of>
DEVICE void write(Of *to, const Run<N> &run) {
    Stored<N, Of> stored;
    stored.set(run);
    *(Stored<N, Of> *)to = stored;
}

/* What would be read back from Items. */
template <int N>
DEVICE Run<N> rounded(const Run<N> &run) {
    Stored<N, Item> stored;
    stored.set(run);
    return widened(stored);
}

template <int N>
DEVICE void add_to(Run<N> &total, const Run<N> &term) {
    UNROLLED_FOR (int e = 0; e < N; e++) total.at[e] += term.at[e];
}

template <class... Of>
DEVICE bool fit_packs(const Of *...pointers) {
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
    const Item *addend;
    bool relu;
    const Item *mask;
};

template <int N>
struct EpilogueInputs {
    Stored<N, Item> addend, mask;
};

template <int N>
DEVICE EpilogueInputs<N> fetch(const Epilogue &after, i64 at) {
    EpilogueInputs<N> inputs = {};
    if (after.addend) inputs.addend = fetch<N>(after.addend + at);
    if (after.mask) inputs.mask = fetch<N>(after.mask + at);
    return inputs;
}

/* It rounds where separate kernels would. `value` must not be a bare product, which the compiler
 * could fuse with the addition. */
template <int N>
DEVICE Run<N> finished(Run<N> value, const Epilogue &after, const EpilogueInputs<N> &inputs) {
    if (after.addend) add_to(value = rounded(value), widened(inputs.addend));
    if (after.relu)
        UNROLLED_FOR (int e = 0; e < N; e++)
            if (value.at[e] <= 0) value.at[e] = 0;
    if (after.mask)
        UNROLLED_FOR (int e = 0; e < N; e++)
            if (inputs.mask[e] <= 0) value.at[e] = 0;
    return value;
}

template <int N>
DEVICE Run<N> finished(const Run<N> &value, const Epilogue &after, i64 at) {
    return finished(value, after, fetch<N>(after, at));
}
