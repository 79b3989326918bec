/* Attention on tensor cores, which stores its scores in neither direction (Dao et al., 2022).
 *
 * A block owns 16 queries or keys for each warp, and goes through the others SPAN at a time. So
 * the gradient takes two kernels, and no atomics. Rows are whole chunks, and count as HEAD long. */
#include "mma.cuh"
#include "philox.cuh"

constexpr int OPERANDS = 9;
#include "strided_index.cuh"

enum {
    QUERY,
    KEY,
    VALUE,
    MASK,
    NOISE, /* it is not stored, but its strides give each draw its place */
    DY,
    OUT,
    DKEY,
    DVALUE
}; /* OUT is y, or the query's gradient */

constexpr int OWN = THREADS / WARP * 16, BYTES = HEAD * sizeof(Operand);
constexpr int BLOCKS = SPAN / 16, WIDTHS = HEAD / 16;
constexpr float LOG2_E = 1.4426950408889634f;

struct Attention {
    Divisor heads; /* of the whole batch */
    int queries, keys, length[OPERANDS];
    i64 row_stride[OPERANDS];
    bool causal, in_pairs; /* whether the results can be stored two at a time */
    float scale, dropout, gain;
};

/* What turns a query's scores into weights, and the weighted mean of their gradients. */
struct alignas(16) Softmax {
    float shift, factor, mean, unused;
};

/* One head of one sample, and the block's place in it. The longest causal work starts first. */
struct Head {
    const Attention &job;
    i64 number, at[OPERANDS];
    int first;
};

DEVICE Head head_of(const Attention &job, const StridedIndex &batch, bool last_first) {
    i64 tile = last_first ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    Head head = {job, peel(tile, job.heads)};
    head.first = tile * OWN;
    locate(batch, head.number, head.at);
    return head;
}

template <int LINES>
DEVICE void copy_rows(u8 *panel, const Head &head, int role, const Operand *data, int first) {
    const Attention &job = head.job;
    int column = own_chunk<BYTES>() * CHUNK,
        rows = role == QUERY || role == DY ? job.queries : job.keys;
    data += head.at[role] + first * job.row_stride[role] + column;
    for_own_chunks<THREADS, LINES, BYTES>(panel, [&](u8 *to, int line) {
        bool exists = (line < rows - first) & (column < job.length[role]);
        copy_async<false>(to, data + line * job.row_stride[role], exists);
    });
}

/* The warp's own rows @ the other rows, transposed. */
DEVICE void compare(Sums (&sums)[BLOCKS], const u8 *own, const u8 *others) {
    UNROLLED_FOR (int j = 0; j < BLOCKS; j++) sums[j] = {};
    _Pragma("unroll(SPLITS ? 4 : HEAD)") for (int step = 0; step < HEAD / STEP; step++) {
        Factor left = factor_of(along_depth<LEFT, BYTES>(own, threadIdx.x / WARP * 16, step));
        UNROLLED_FOR (int j = 0; j < BLOCKS; j++)
            multiply_add(sums[j], left, factor_of(along_depth<RIGHT, BYTES>(others, 16 * j, step)));
    }
}

/* sums += weights @ the other rows. */
DEVICE void mix(Sums (&sums)[WIDTHS], const Sums (&weights)[BLOCKS], const u8 *others) {
    UNROLLED_FOR (int step = 0; step < SPAN / STEP; step++) {
        Factor left = factor_of(as_fragment(weights[step * STEP / 16], step % 2));
        UNROLLED_FOR (int j = 0; j < WIDTHS; j++)
            multiply_add(sums[j], left,
                         factor_of(across_depth<RIGHT, BYTES>(others, 16 * j, step)));
    }
}

/* Goes through a lane's scores. Each is in one of its two own rows, and in one of the span's. */
#define FOR_SCORES(n) UNROLLED_FOR (int n = 0; n < 8 * BLOCKS; n++)
DEVICE float &entry(Sums (&sums)[BLOCKS], int n) { return sums[n / 8].at[n / 4 % 2][n % 4]; }
DEVICE int half_of(int n) { return n / 2 % 2; }
DEVICE int other_row(int n) { return n / 8 * 16 + column_of<false>(n / 4 % 2) + n % 2; }
DEVICE int own_row(const Head &head, int half) {
    return head.first + threadIdx.x / WARP * 16 + row_of<false>(half);
}

/* Scale and mask the scores. With dropout, `kept` gets the factor of each weight. */
template <bool OWNS_QUERIES>
DEVICE void prepare(Sums (&scores)[BLOCKS], Sums (&kept)[BLOCKS], const Head &head, int start,
                    const float *mask, const i64 *generator) {
    const Attention &job = head.job;
    int first_query = OWNS_QUERIES ? head.first : start,
        first_key = OWNS_QUERIES ? start : head.first;
    int last_query = first_query + (OWNS_QUERIES ? OWN : SPAN) - 1;
    int last_key = first_key + (OWNS_QUERIES ? SPAN : OWN) - 1;
    bool sees_all =
        last_query < job.queries && last_key < job.keys && !(job.causal && last_key > first_query);
    FOR_SCORES(n) entry(scores, n) *= job.scale, entry(kept, n) = 1;
    if (sees_all && !HAS_MASK && !HAS_NOISE) return;
    int low[2], high[2], base = start + other_row(0); /* what each own row sees, from `base` on */
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        int own = own_row(head, half), end = OWNS_QUERIES ? job.keys : job.queries;
        if (OWNS_QUERIES && job.causal) end = smaller(end, own + 1);
        low[half] = (job.causal ? own : 0) - base;
        high[half] = (own < (OWNS_QUERIES ? job.queries : job.keys) ? end : 0) - base;
    }
    auto query_and_key = [&](int n, int &query, int &key) {
        int own = own_row(head, half_of(n)), other = base + n / 4 * 8 + n % 2;
        query = OWNS_QUERIES ? own : other, key = OWNS_QUERIES ? other : own;
    };
    int query, key;
    static_assert(8 * BLOCKS <= 32);
    u32 dropped = 0; /* a bit for each score. Unrolled, the draws would spill registers */
    _Pragma("unroll 2") for (int n = 0; HAS_NOISE && n < 8 * BLOCKS; n++) {
        query_and_key(n, query, key);
        i64 at = head.at[NOISE] + query * job.row_stride[NOISE] + key;
        dropped |= (u32)(uniform_at<float>(generator, at) < job.dropout) << n;
    }
    FOR_SCORES(n) {
        query_and_key(n, query, key);
        int ahead = n / 4 * 8 + n % 2;
        bool is_seen = (OWNS_QUERIES | (ahead >= low[half_of(n)])) & (ahead < high[half_of(n)]);
        if (HAS_MASK && is_seen)
            entry(scores, n) += mask[head.at[MASK] + query * job.row_stride[MASK] + key];
        if (HAS_NOISE) entry(kept, n) = dropped >> n & 1 ? 0 : job.gain;
        if (!is_seen) entry(scores, n) = -INFINITY;
    }
}

DEVICE float quick_exp(float x) { return quick_exp2(x * LOG2_E); }

/* Over the four lanes that share a row. */
DEVICE float row_sum(float value) {
    value += __shfl_xor_sync(WHOLE_WARP, value, 1);
    return value + __shfl_xor_sync(WHOLE_WARP, value, 2);
}

/* A softmax so far. Each lane has its own part of the sum. */
struct Running {
    float largest = -INFINITY, shift = 0, sum = 0;
};

/* Scores become exponentials. Earlier ones have to be multiplied by `shrink`. */
DEVICE void advance(Running (&rows)[2], float (&shrink)[2], Sums (&scores)[BLOCKS]) {
    float largest[] = {rows[0].largest, rows[1].largest};
    FOR_SCORES(n) largest[half_of(n)] = fmax(largest[half_of(n)], entry(scores, n));
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        float top = fmax(largest[half], __shfl_xor_sync(WHOLE_WARP, largest[half], 1));
        top = fmax(top, __shfl_xor_sync(WHOLE_WARP, top, 2));
        rows[half].shift = top == -INFINITY ? 0 : top;
        shrink[half] = quick_exp(rows[half].largest - rows[half].shift);
        rows[half].largest = top, rows[half].sum *= shrink[half];
    }
    FOR_SCORES(n) {
        Running &row = rows[half_of(n)];
        row.sum += entry(scores, n) = quick_exp(entry(scores, n) - row.shift);
    }
}

DEVICE float factor_for(const Running &row) {
    float sum = row_sum(row.sum);
    return sum == 0 ? 0 : 1 / sum;
}

DEVICE void store_rows(Item *data, const Head &head, int role, const Sums (&sums)[WIDTHS],
                       float first_factor, float second_factor) {
    const Attention &job = head.job;
    UNROLLED_FOR (int n = 0; n < 4 * WIDTHS; n++) {
        int half = n / 2 % 2, row = own_row(head, half);
        int column = n / 4 * 16 + column_of<IS_TF32>(n % 2), left = job.length[role] - column;
        if (row >= (role == OUT ? job.queries : job.keys) || left <= 0) continue;
        Item *to = data + head.at[role] + row * job.row_stride[role] + column;
        Run<2> pair = pair_of<IS_TF32>(sums[n / 4], half, n % 2);
        UNROLLED_FOR (int e = 0; e < 2; e++) pair.at[e] *= half ? second_factor : first_factor;
        if (job.in_pairs)
            write(to, pair);
        else
            UNROLLED_FOR (int e = 0; e < 2; e++)
                if (e < left) to[e] = pair.at[e];
    }
}

constexpr int PANEL = SPAN * BYTES, STAGE = 2 * PANEL + SPAN * sizeof(Softmax);

/* Calls visit(stage, start) for each span, while copy(stage, start) fills the other stage. */
template <class Copy, class Visit>
DEVICE void for_spans(u8 *ring, int first, int end, Copy copy, Visit visit) {
    int stage = 0;
    if (first < end) copy(ring, first);
    commit_copies();
    _Pragma("unroll 1") for (int start = first; start < end; start += SPAN, stage = STAGE - stage) {
        wait_for_copies<0>();
        __syncthreads();
        if (start + SPAN < end) copy(ring + STAGE - stage, start + SPAN);
        commit_copies();
        visit(ring + stage, start);
    }
    wait_for_copies<0>();
}

template <class Visit>
DEVICE void for_keys(u8 *ring, const Head &head, const Operand *key, const Operand *value,
                     Visit visit) {
    int end = head.job.causal ? smaller(head.first + OWN, head.job.keys) : head.job.keys;
    auto copy = [&](u8 *stage, int start) {
        copy_rows<SPAN>(stage, head, KEY, key, start);
        copy_rows<SPAN>(stage + PANEL, head, VALUE, value, start);
    };
    for_spans(ring, 0, end, copy, visit);
}

KERNEL(THREADS, RESIDENT)
attend(const Attention job, const StridedIndex batch, const Operand *query, const Operand *key,
       const Operand *value, const float *mask, const i64 *generator, Item *y) {
    Head head = head_of(job, batch, true);
    u8 *queries = dynamic_shared_memory();
    copy_rows<OWN>(queries, head, QUERY, query, head.first);
    Sums results[WIDTHS] = {};
    Running rows[2];
    for_keys(queries + OWN * BYTES, head, key, value, [&](const u8 *stage, int start) {
        Sums scores[BLOCKS], kept[BLOCKS];
        float shrink[2];
        compare(scores, queries, stage);
        prepare<true>(scores, kept, head, start, mask, generator);
        advance(rows, shrink, scores);
        FOR_SCORES(n) entry(scores, n) *= entry(kept, n);
        UNROLLED_FOR (int n = 0; n < 8 * WIDTHS; n++)
            results[n / 8].at[n / 4 % 2][n % 4] *= shrink[half_of(n)];
        mix(results, scores, stage + PANEL);
    });
    store_rows(y, head, OUT, results, factor_for(rows[0]), factor_for(rows[1]));
}

/* A first pass finds each query's Softmax, which the keys' kernel needs too. */
KERNEL(THREADS, RESIDENT)
query_gradient(const Attention job, const StridedIndex batch, const Operand *query,
               const Operand *key, const Operand *value, const float *mask, const i64 *generator,
               const Operand *dy, Item *dquery, float *softmaxes) {
    Head head = head_of(job, batch, true);
    u8 *queries = dynamic_shared_memory(), *dys = queries + OWN * BYTES, *ring = dys + OWN * BYTES;
    copy_rows<OWN>(queries, head, QUERY, query, head.first);
    copy_rows<OWN>(dys, head, DY, dy, head.first);
    Sums scores[BLOCKS], gradients[BLOCKS];
    auto compare_both = [&](const u8 *stage, int start) {
        Sums kept[BLOCKS];
        compare(scores, queries, stage);
        compare(gradients, dys, stage + PANEL);
        prepare<true>(scores, kept, head, start, mask, generator);
        FOR_SCORES(n) entry(gradients, n) *= entry(kept, n);
    };

    Running rows[2];
    float moments[2] = {};
    for_keys(ring, head, key, value, [&](const u8 *stage, int start) {
        float shrink[2];
        compare_both(stage, start);
        advance(rows, shrink, scores);
        moments[0] *= shrink[0], moments[1] *= shrink[1];
        FOR_SCORES(n) moments[half_of(n)] += entry(scores, n) * entry(gradients, n);
    });
    Softmax own[2];
    UNROLLED_FOR (int half = 0; half < 2; half++) {
        float factor = factor_for(rows[half]);
        own[half] = {rows[half].shift, factor, row_sum(moments[half]) * factor};
        if (int row = own_row(head, half); row < job.queries && threadIdx.x % 4 == 0)
            ((Softmax *)softmaxes)[head.number * job.queries + row] = own[half];
    }
    __syncthreads();

    Sums results[WIDTHS] = {};
    for_keys(ring, head, key, value, [&](const u8 *stage, int start) {
        compare_both(stage, start);
        FOR_SCORES(n) {
            const Softmax &row = own[half_of(n)];
            float weight = quick_exp(entry(scores, n) - row.shift) * row.factor;
            entry(gradients, n) = weight * (entry(gradients, n) - row.mean);
        }
        mix(results, gradients, stage);
    });
    store_rows(dquery, head, OUT, results, job.scale, job.scale);
}

KERNEL(THREADS, RESIDENT)
key_gradients(const Attention job, const StridedIndex batch, const Operand *query,
              const Operand *key, const Operand *value, const float *mask, const i64 *generator,
              const Operand *dy, Item *dkey, Item *dvalue, const float *softmaxes) {
    Head head = head_of(job, batch, false);
    u8 *keys = dynamic_shared_memory(), *values = keys + OWN * BYTES;
    copy_rows<OWN>(keys, head, KEY, key, head.first);
    copy_rows<OWN>(values, head, VALUE, value, head.first);
    auto copy = [&](u8 *stage, int start) {
        copy_rows<SPAN>(stage, head, QUERY, query, start);
        copy_rows<SPAN>(stage + PANEL, head, DY, dy, start);
        const Softmax *from = (const Softmax *)softmaxes + head.number * job.queries + start;
        if (int n = threadIdx.x; n < SPAN)
            copy_async<false>((Softmax *)(stage + 2 * PANEL) + n, from + n,
                              start + n < job.queries);
    };
    Sums dkeys[WIDTHS] = {}, dvalues[WIDTHS] = {};
    int first = job.causal ? head.first : 0;
    for_spans(values + OWN * BYTES, first, job.queries, copy, [&](const u8 *stage, int start) {
        Sums scores[BLOCKS], gradients[BLOCKS], kept[BLOCKS];
        compare(scores, keys, stage);
        compare(gradients, values, stage + PANEL);
        prepare<false>(scores, kept, head, start, mask, generator);
        FOR_SCORES(n) {
            Softmax row = ((const Softmax *)(stage + 2 * PANEL))[other_row(n)];
            float weight = quick_exp(entry(scores, n) - row.shift) * row.factor;
            entry(gradients, n) = weight * (entry(gradients, n) * entry(kept, n) - row.mean);
            entry(scores, n) = weight * entry(kept, n);
        }
        mix(dvalues, scores, stage + PANEL);
        mix(dkeys, gradients, stage);
    });
    store_rows(dkey, head, DKEY, dkeys, job.scale, job.scale);
    store_rows(dvalue, head, DVALUE, dvalues, 1, 1);
}
