/* Scaled dot-product attention, a block of queries at a time, so that the scores never leave the
 * cache. The gradient computes them again. The launch contracts are in _ops/attention.py and
 * _ops/varlen_attention.py. */
#include "flushed_math.h"
#include "lanes.h"
#include "panels.h"
#include "philox.h"

enum { MOST_ROWS = 48, TASK_PRODUCTS = 1 << 17 };
enum { QUERY, KEY, VALUE, MASK, GENERATOR, DY }; /* after the outputs */

typedef struct {
    const cs_view *outputs, *inputs;
    int64_t heads, queries, keys, depth, value_depth;
    int64_t rows;                    /* of a block of queries */
    int64_t score_pitch, line_pitch; /* of a row of scores, and of a query, key or value */
    int64_t parts, heads_per_task;
    int64_t first_draw, draws_per_head; /* where the first head's noise starts, and the next */
    int64_t longest;                    /* of sequences that are packed end to end, or else 0 */
    int causal, backward;
    real scale, dropout;
    cs_scratch scratch;
} job;

/* One thread's buffers. Packed operands are named for what runs along their columns. */
typedef struct {
    real *keys, *features, *query, *scores, *result, *noise;
    real *values, *dy, *dscores, *packed_block, *dkey, *dvalue; /* only going back */
} scratch;

static scratch scratch_in(const job *work, cs_arena *arena) {
    int64_t keys = work->score_pitch, line = work->line_pitch * sizeof(real);
    int64_t scores = work->rows * keys * sizeof(real);
    scratch own = {0};
    own.keys = cs_take(arena, keys * line), own.features = cs_take(arena, keys * line);
    own.query = cs_take(arena, work->rows * line), own.result = cs_take(arena, work->rows * line);
    own.scores = cs_take(arena, scores);
    if (work->dropout > 0) own.noise = cs_take(arena, scores + 2 * BLOCK * sizeof(real));
    if (!work->backward) return own;
    own.values = cs_take(arena, keys * line), own.dscores = cs_take(arena, scores);
    own.dy = cs_take(arena, work->rows * line);
    own.packed_block = cs_take(arena, work->rows * line);
    own.dkey = cs_take(arena, keys * line), own.dvalue = cs_take(arena, keys * line);
    return own;
}

static void set_lengths(job *work, int64_t queries, int64_t keys) {
    work->queries = queries, work->keys = keys, work->rows = even_piece(queries, MOST_ROWS, 2);
    work->score_pitch = cs_round_up(keys, 2 * PANEL) + PANEL; /* never a power of two */
}

static int64_t lay_out(job *work, const cs_launch *launch) {
    const cs_view *inputs = launch->views + launch->outputs;
    int last = inputs->ndim - 1;
    *work = (job){
        .outputs = launch->views,
        .inputs = inputs,
        .queries = inputs[QUERY].shape[last - 1],
        .keys = inputs[KEY].shape[last - 1],
        .depth = inputs[KEY].shape[last],
        .value_depth = inputs[VALUE].shape[last],
        .causal = (int)launch->ints[0],
        .longest = inputs[MASK].data && inputs[MASK].dtype == CS_INT64 ? launch->ints[1] : 0,
        .backward = launch->outputs > 1,
        .scale = (real)launch->reals[0],
        .dropout = (real)launch->reals[1],
    };
    work->heads = cs_size(inputs) / (work->queries * work->depth);
    work->draws_per_head = work->queries * (work->longest ? work->longest : work->keys);
    set_lengths(work, work->queries, work->longest ? work->longest : work->keys);
    work->line_pitch = cs_round_up(cs_max(work->depth, work->value_depth), PANEL);
    /* Going back, a head's blocks add into the same sums, so they stay on one thread. */
    work->parts = work->backward ? 1 : cs_ceil_div(launch->threads, work->heads);
    work->heads_per_task =
        cs_ceil_div(TASK_PRODUCTS, work->queries * work->keys * work->line_pitch);
    if (work->heads_per_task > 1) work->parts = 1;
    if (work->longest) { /* a task has some heads of one sequence */
        int64_t pieces = cs_ceil_div(8 * launch->threads, inputs[MASK].shape[0]);
        work->rows = MOST_ROWS, work->parts = 1;
        work->heads_per_task = cs_ceil_div(work->heads, pieces);
    }
    cs_arena measured = {0}, arena = {launch->workspace};
    scratch_in(work, &measured);
    work->scratch = cs_take_scratch(&arena, launch->threads, measured.used);
    return arena.used;
}

static void copy_rows(real *to, int64_t to_stride, const real *from, int64_t from_stride,
                      int64_t rows, int64_t length, real factor) {
    for (; rows; rows--, to += to_stride, from += from_stride)
        for (int64_t j = 0; j < length; j += LANES)
            store_first(to + j, load_first(from + j, length - j) * factor, length - j);
}

/* Some queries of one head, and how many keys any of them sees. */
typedef struct {
    int64_t head, top, rows, keys;
} block;

INLINE block block_at(const job *work, int64_t head, int64_t top) {
    int64_t rows = cs_min(work->rows, work->queries - top);
    return (block){head, top, rows, work->causal ? cs_min(work->keys, top + rows) : work->keys};
}

INLINE matrix rows_of(const cs_view *view, block at) {
    return view->data ? from_corner(matrix_of(view, at.head), at.top, 0) : (matrix){0};
}

/* The heads of a sample lie side by side, in runs too short for the processor to fetch ahead. So
 * each row of exponentials, which leaves memory idle, fetches that row of the next head. */
typedef struct {
    int count;
    struct {
        matrix rows;
        int64_t height, length;
    } operands[7];
} forecast;

static forecast next_head(const job *work, int64_t head) {
    forecast soon = {0};
    if (head + 1 == work->heads) return soon;
    const cs_view *end = work->inputs + (work->backward ? DY + 1 : MASK);
    for (const cs_view *view = work->outputs; view < end; view++) {
        if (view == work->inputs + MASK || view == work->inputs + GENERATOR) continue;
        soon.operands[soon.count].rows = matrix_of(view, head + 1);
        soon.operands[soon.count].height = view->shape[view->ndim - 2];
        soon.operands[soon.count++].length = view->shape[view->ndim - 1];
    }
    return soon;
}

INLINE void fetch_row(const forecast *soon, int64_t row) {
    for (int n = 0; n < soon->count; n++)
        if (row < soon->operands[n].height)
            fetch(from_corner(soon->operands[n].rows, row, 0).data, soon->operands[n].length);
}

/* Leaves the exponentials in `scores`, with zeros up to a whole panel, and gives the factors that
 * make them sum to 1. A row with every key masked is all zeros. */
static void exponentiate_scores(const job *work, const scratch *own, block at, const forecast *soon,
                                real *factors) {
    matrix query = rows_of(&work->inputs[QUERY], at), mask = rows_of(&work->inputs[MASK], at);
    int64_t pitch = work->score_pitch, padded = cs_round_up(at.keys, PANEL);
    copy_rows(own->query, work->line_pitch, query.data, query.down, at.rows, work->depth,
              work->scale);
    multiply_packed(own->scores, pitch, (matrix){own->query, work->line_pitch, 1}, at.rows,
                    own->keys, work->depth, work->depth, at.keys, 0);
    for (int64_t i = 0; i < at.rows; i++) {
        real *row = own->scores + i * pitch;
        int64_t seen = work->causal ? cs_min(at.keys, at.top + i + 1) : at.keys;
        vec even = splat(-INFINITY), odd = even;
        for (int64_t j = 0; j < padded; j += LANES) {
            vec score = load(row + j);
            if (mask.data && j < seen) score += load_first(mask.data + i * mask.down + j, seen - j);
            if (j + LANES > seen) score = pick(first_lanes(seen - j), score, splat(-INFINITY));
            store(row + j, score);
            vec largest = larger(score, even);
            even = odd, odd = largest;
        }
        real largest = largest_lane(larger(even, odd));
        factors[i] = largest == -INFINITY ? 0 : largest;
    }
    for (int64_t i = 0; i < at.rows; i++) {
        real *row = own->scores + i * pitch, largest = factors[i];
        fetch_row(soon, at.top + i);
        INDEPENDENT_FOR (int64_t j = 0; j < padded; j++) row[j] = flushed_exp(row[j] - largest);
    }
    for (int64_t i = 0; i < at.rows; i++) {
        const real *row = own->scores + i * pitch;
        vec even = splat(0), odd = even;
        for (int64_t j = 0; j < padded; j += PANEL)
            even += load(row + j), odd += load(row + j + LANES);
        real sum = sum_of_lanes(even + odd);
        factors[i] = sum == 0 ? 0 : 1 / sum;
    }
}

/* The block's part of what a uniform fill of all the scores would draw. No data without dropout. */
static matrix draw_noise(const job *work, const scratch *own, block at) {
    if (!own->noise) return (matrix){0};
    const uint64_t *state = (const uint64_t *)work->inputs[GENERATOR].data;
    int64_t origin = work->first_draw + at.head * work->draws_per_head;
    int64_t start = origin + at.top * work->keys, first = start / BLOCK;
    for (int64_t n = first; n * BLOCK < start + at.rows * work->keys; n++) {
        int64_t column = (n * BLOCK - origin) % work->keys;
        if (column >= at.keys && column + BLOCK <= work->keys) continue; /* no query sees these */
        uint32_t words[WORDS];
        real *out = own->noise + (n - first) * BLOCK;
        draw_words(words, state[0], state[1] + n * COUNTERS);
        INDEPENDENT_FOR (int i = 0; i < BLOCK; i++) out[i] = fraction(words, i);
    }
    return (matrix){own->noise + start % BLOCK, work->keys, 1};
}

INLINE void drop(const job *work, real *row, const real *noise, int64_t count) {
    real p = work->dropout, gain = p < 1 ? 1 / (1 - p) : 0;
    INDEPENDENT_FOR (int64_t j = 0; j < count; j++) row[j] *= noise[j] < p ? 0 : gain;
}

static void attend(const job *work, const scratch *own, int64_t head, int64_t part) {
    pack_panels(own->keys, flipped(matrix_of(&work->inputs[KEY], head)), work->depth, work->keys);
    pack_panels(own->features, matrix_of(&work->inputs[VALUE], head), work->keys,
                work->value_depth);
    const forecast soon = next_head(work, head);
    for (int64_t top = part * work->rows; top < work->queries; top += work->parts * work->rows) {
        block at = block_at(work, head, top);
        matrix y = rows_of(work->outputs, at), noise = draw_noise(work, own, at);
        real factors[MOST_ROWS];
        exponentiate_scores(work, own, at, &soon, factors);
        for (int64_t i = 0; noise.data && i < at.rows; i++)
            drop(work, own->scores + i * work->score_pitch, noise.data + i * noise.down, at.keys);
        multiply_packed(own->result, work->line_pitch, (matrix){own->scores, work->score_pitch, 1},
                        at.rows, own->features, work->keys, at.keys, work->value_depth, 0);
        for (int64_t i = 0; i < at.rows; i++)
            copy_rows((real *)y.data + i * y.down, 0, own->result + i * work->line_pitch, 0, 1,
                      work->value_depth, factors[i]);
    }
}

/* The exponentials become the weights, and the gradient of those becomes that of the scores. */
static void differentiate_softmax(const job *work, const scratch *own, block at,
                                  const real *factors) {
    matrix noise = draw_noise(work, own, at);
    int64_t padded = cs_round_up(at.keys, PANEL);
    for (int64_t i = 0; i < at.rows; i++) {
        real *p = own->scores + i * work->score_pitch, *g = own->dscores + i * work->score_pitch;
        if (noise.data) drop(work, g, noise.data + i * noise.down, at.keys);
        vec even = splat(0), odd = even;
        for (int64_t j = 0; j < padded; j += PANEL)
            even += load(p + j) * load(g + j), odd += load(p + j + LANES) * load(g + j + LANES);
        real factor = factors[i], mean = sum_of_lanes(even + odd) * factor;
        for (int64_t j = 0; j < padded; j += LANES) {
            vec weight = load(p + j) * factor;
            store(p + j, weight);
            store(g + j, weight * (load(g + j) - mean));
        }
        if (noise.data) drop(work, p, noise.data + i * noise.down, at.keys);
    }
}

/* sums += scores.T @ lines */
static void add_by_key(const job *work, const scratch *own, block at, real *sums,
                       const real *scores, const real *lines, int64_t length) {
    pack_panels(own->packed_block, (matrix){lines, work->line_pitch, 1}, at.rows, length);
    multiply_packed(sums, work->line_pitch, (matrix){scores, 1, work->score_pitch}, at.keys,
                    own->packed_block, at.rows, at.rows, length, ACCUMULATE);
}

static void differentiate(const job *work, const scratch *own, int64_t head) {
    int64_t line = work->line_pitch, keys = work->keys;
    matrix key = matrix_of(&work->inputs[KEY], head);
    pack_panels(own->keys, flipped(key), work->depth, keys);
    pack_panels(own->features, key, keys, work->depth);
    pack_panels(own->values, flipped(matrix_of(&work->inputs[VALUE], head)), work->value_depth,
                keys);
    memset(own->dkey, 0, keys * line * sizeof(real));
    memset(own->dvalue, 0, keys * line * sizeof(real));
    const forecast soon = next_head(work, head);
    for (int64_t top = 0; top < work->queries; top += work->rows) {
        block at = block_at(work, head, top);
        matrix dy = rows_of(&work->inputs[DY], at), dquery = rows_of(&work->outputs[QUERY], at);
        real factors[MOST_ROWS];
        exponentiate_scores(work, own, at, &soon, factors);
        copy_rows(own->dy, line, dy.data, dy.down, at.rows, work->value_depth, 1);
        multiply_packed(own->dscores, work->score_pitch, (matrix){own->dy, line, 1}, at.rows,
                        own->values, work->value_depth, work->value_depth, at.keys, 0);
        differentiate_softmax(work, own, at, factors);
        multiply_packed(own->result, line, (matrix){own->dscores, work->score_pitch, 1}, at.rows,
                        own->features, keys, at.keys, work->depth, 0);
        copy_rows((real *)dquery.data, dquery.down, own->result, line, at.rows, work->depth,
                  work->scale);
        add_by_key(work, own, at, own->dkey, own->dscores, own->query, work->depth);
        add_by_key(work, own, at, own->dvalue, own->scores, own->dy, work->value_depth);
    }
    matrix dkey = matrix_of(&work->outputs[KEY], head);
    matrix dvalue = matrix_of(&work->outputs[VALUE], head);
    copy_rows((real *)dkey.data, dkey.down, own->dkey, line, keys, work->depth, 1);
    copy_rows((real *)dvalue.data, dvalue.down, own->dvalue, line, keys, work->value_depth, 1);
}

static void run_heads(void *data, int64_t task, int thread) {
    const job *work = data;
    scratch own = scratch_in(work, &(cs_arena){cs_scratch_of(work->scratch, thread)});
    int64_t first = task / work->parts * work->heads_per_task;
    for (int64_t head = first; head < cs_min(first + work->heads_per_task, work->heads); head++)
        if (work->backward)
            differentiate(work, &own, head);
        else
            attend(work, &own, head, task % work->parts);
}

/* As a launch of its own. The tokens after the last sequence count as one more, and get zeros. */
static void run_sequence(void *data, int64_t task, int thread) {
    job work = *(const job *)data;
    const int64_t *offsets = (const int64_t *)work.inputs[MASK].data;
    int64_t pieces = cs_ceil_div(work.heads, work.heads_per_task), sequence = task / pieces;
    int is_rest = sequence + 1 == work.inputs[MASK].shape[0];
    int outputs = (int)(work.inputs - work.outputs);
    int64_t first = cs_min(cs_max(offsets[sequence], 0), work.queries);
    int64_t end = is_rest ? work.queries : cs_min(offsets[sequence + 1], work.queries);
    if (end <= first || (is_rest && task % pieces)) return;
    int64_t length = is_rest ? end - first : cs_min(end - first, work.longest);
    cs_view views[CS_MAX_OPERANDS];
    for (int n = 0; n < outputs + (work.backward ? DY + 1 : GENERATOR + 1); n++) {
        views[n] = work.outputs[n];
        if (n == outputs + MASK || n == outputs + GENERATOR) continue;
        int axis = views[n].ndim - 2;
        views[n].data += first * views[n].strides[axis] * (int64_t)sizeof(real);
        views[n].shape[axis] = length;
        for (int64_t head = 0; is_rest && n < outputs && head < work.heads; head++)
            for (int64_t i = 0; i < length; i++)
                memset((real *)from_corner(matrix_of(views + n, head), i, 0).data, 0,
                       views[n].shape[axis + 1] * sizeof(real));
    }
    views[outputs + MASK].data = NULL;
    work.outputs = views, work.inputs = views + outputs, work.first_draw = first * work.longest;
    set_lengths(&work, length, length);
    if (!is_rest) run_heads(&work, task % pieces, thread);
}

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

static void run(cs_launch *launch) {
    job work;
    lay_out(&work, launch);
    int64_t tasks = cs_ceil_div(work.heads, work.heads_per_task) * work.parts;
    if (work.longest)
        cs_parallel(launch->threads, tasks * work.inputs[MASK].shape[0], run_sequence, &work);
    else
        cs_parallel(launch->threads, tasks, run_heads, &work);
}

const cs_kernel OF_REAL(attention)[] = {
    {"attention", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL, "TTTTTl"},
    {"attention_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL, "TTTTTTTl"},
    {"varlen_attention", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL, "TTTTll"},
    {"varlen_attention_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL, "TTTTTTll"},
    {0},
};
