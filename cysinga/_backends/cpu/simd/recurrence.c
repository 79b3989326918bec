/* One direction of one recurrent layer, over all its steps: only the part that must go in order.
 *
 * The weights are packed once. Each step multiplies a block of the state by them, and applies the
 * cell while the sums are in cache. The launch contract is in _ops/recurrence.py. */
#include "flushed_math.h"
#include "panels.h"

enum { RNN_TANH, RNN_RELU, GRU, LSTM };
enum { MOST_GATES = 4, UNITS = 64, MOST_ROWS = 48 };           /* the size of a block */
enum { STEP_PRODUCTS = 1 << 16, SEQUENCE_PRODUCTS = 1 << 18 }; /* worth another thread */
enum { LARGE_WEIGHTS = 1 << 20 };
enum { SUMS_STRIDE = MOST_GATES * UNITS + 16, SCRATCH = MOST_ROWS * SUMS_STRIDE };

typedef struct {
    int cell, reverse, backward, fetches, has_far_weights;
    int64_t steps, batch, hidden, gate_count, width; /* width is that of all the gates */
    int64_t rows, unit_blocks, turn;
    real *y, *gates, *states, *cells; /* going back, y is its gradient */
    real *dprojected, *drecurrent, *dh, *dc;
    const real *weight, *bias;
    const int64_t *lengths;
    real *packed;
    cs_scratch scratch;
} job;

static int64_t lay_out(job *net, const cs_launch *launch) {
    int backward = launch->table != NULL;
    const cs_view *views = launch->views + 4 * backward; /* past the gradients */
#define OPERAND(index) ((real *)launch->views[index].data)
    *net = (job){
        .cell = (int)launch->ints[0],
        .reverse = (int)launch->ints[1],
        .backward = backward,
        .steps = views[0].shape[0],
        .batch = views[0].shape[1],
        .hidden = views[0].shape[2],
        .width = views[1].shape[2],
        .y = (real *)views[0].data,
        .gates = (real *)views[1].data,
        .states = (real *)views[2].data,
        .cells = (real *)views[3].data,
        .weight = (const real *)views[4].data,
        .lengths = (const int64_t *)views[5].data,
    };
    if (backward)
        net->dprojected = OPERAND(0), net->drecurrent = OPERAND(1) ? OPERAND(1) : OPERAND(0),
        net->dh = OPERAND(2), net->dc = OPERAND(3);
    else
        net->bias = OPERAND(6);
#undef OPERAND
    net->gate_count = net->width / net->hidden;
    net->unit_blocks = cs_ceil_div(net->hidden, UNITS);
    net->has_far_weights =
        net->hidden * net->width * (int64_t)sizeof(real) > cs_cpu.second_cache / 2;
    cs_arena arena = {launch->workspace};
    net->packed = cs_take(&arena, net->width * cs_round_up(net->hidden, PANEL) * sizeof(real));
    net->scratch = cs_take_scratch(&arena, launch->threads, SCRATCH * sizeof(real));
    return arena.used;
}

/* In the order of their use. Going forward, each gate of a block of units has a matrix. */
INLINE real *packed_at(const job *net, int64_t gate, int64_t unit) {
    if (net->backward) return net->packed + unit * net->width;
    int64_t columns = cs_round_up(cs_min(UNITS, net->hidden - unit), PANEL);
    return net->packed + (unit * net->gate_count + gate * columns) * net->hidden;
}

static void pack_block(void *data, int64_t block, int thread) {
    const job *net = data;
    int64_t unit = block * UNITS, count = cs_min(UNITS, net->hidden - unit);
    matrix weight = {net->weight, net->hidden, 1};
    if (net->backward)
        pack_panels(packed_at(net, 0, unit), from_corner(weight, 0, unit), net->width, count);
    else
        for (int64_t gate = 0; gate < net->gate_count; gate++)
            pack_panels(packed_at(net, gate, unit),
                        flipped(from_corner(weight, gate * net->hidden + unit, 0)), net->hidden,
                        count);
}

/* Where some units of one sample are at one step, in each kind of operand. */
typedef struct {
    int64_t unit, count, sample, y, gates, before, after;
    int is_padding;
} place;

INLINE place place_of(const job *net, int64_t step, int64_t row, int64_t unit) {
    int64_t line = step * net->batch + row, y = line * net->hidden + unit;
    int64_t slot = net->batch * net->hidden;
    return (place){unit,
                   cs_min(UNITS, net->hidden - unit),
                   row * net->hidden + unit,
                   y,
                   line * net->width + unit,
                   y + net->reverse * slot,
                   y + !net->reverse * slot,
                   net->lengths && step >= net->lengths[row]};
}

#define EACH_UNIT INDEPENDENT_FOR (int64_t j = 0; j < at.count; j++)

static void apply_cell(const job *net, const place at, const real *sums) {
    const int64_t next = net->hidden; /* from one gate to the next */
    const real *bias = net->bias + at.unit, *h_before = net->states + at.before;
    real *gates = net->gates + at.gates, *h = net->states + at.after;
    size_t bytes = at.count * sizeof(real);
    if (at.is_padding) {
        memcpy(h, h_before, bytes);
        if (net->cell == LSTM) memcpy(net->cells + at.after, net->cells + at.before, bytes);
        memset(net->y + at.y, 0, bytes);
        return;
    }
#define RECURRENT(gate) (sums[(gate) * UNITS + j] + bias[(gate) * next + j])
#define TOTAL(gate) (gates[(gate) * next + j] + RECURRENT(gate))
    if (net->cell == LSTM) {
        const real *c_before = net->cells + at.before;
        real *c = net->cells + at.after;
        /* Short loops, so that the processor can overlap their long chains. */
        EACH_UNIT gates[j] = flushed_sigmoid(TOTAL(0));
        EACH_UNIT gates[next + j] = flushed_sigmoid(TOTAL(1));
        EACH_UNIT gates[2 * next + j] = tanh(TOTAL(2));
        EACH_UNIT gates[3 * next + j] = flushed_sigmoid(TOTAL(3));
        EACH_UNIT c[j] = gates[next + j] * c_before[j] + gates[j] * gates[2 * next + j];
        EACH_UNIT h[j] = gates[3 * next + j] * tanh(c[j]);
    } else if (net->cell == GRU) {
        real *candidate = net->cells + at.after;
        EACH_UNIT gates[j] = flushed_sigmoid(TOTAL(0));
        EACH_UNIT gates[next + j] = flushed_sigmoid(TOTAL(1));
        EACH_UNIT candidate[j] = RECURRENT(2);
        EACH_UNIT gates[2 * next + j] = tanh(gates[2 * next + j] + gates[j] * candidate[j]);
        EACH_UNIT h[j] =
            gates[2 * next + j] + gates[next + j] * (h_before[j] - gates[2 * next + j]);
    } else if (net->cell == RNN_TANH) {
        EACH_UNIT h[j] = tanh(TOTAL(0));
    } else {
        EACH_UNIT h[j] = TOTAL(0) <= 0 ? 0 : TOTAL(0);
    }
    memcpy(net->y + at.y, h, bytes);
}

/* `dh` comes in as the whole gradient of the state after the step, apart from that of y. It leaves
 * as the part of the gradient of the state before which does not pass through the weights. */
static void apply_cell_gradient(const job *net, const place at) {
    const int64_t next = net->hidden;
    const real *gates = net->gates + at.gates, *dy = net->y + at.y, *h = net->states + at.after;
    real *dgates = net->dprojected + at.gates, *drecurrent = net->drecurrent + at.gates;
    real *dh = net->dh + at.sample;
    if (at.is_padding) {
        for (int64_t gate = 0; gate < net->gate_count; gate++)
            EACH_UNIT dgates[gate * next + j] = drecurrent[gate * next + j] = 0;
    } else if (net->cell == LSTM) {
        const real *c_before = net->cells + at.before, *c = net->cells + at.after;
        real *dc = net->dc + at.sample, squashed[UNITS];
        EACH_UNIT squashed[j] = tanh(c[j]);
        EACH_UNIT {
            real i = gates[j], f = gates[next + j], g = gates[2 * next + j],
                 o = gates[3 * next + j];
            real total = dh[j] + dy[j];
            real dcell = dc[j] + total * o * (1 - squashed[j] * squashed[j]);
            dgates[j] = dcell * g * i * (1 - i);
            dgates[next + j] = dcell * c_before[j] * f * (1 - f);
            dgates[2 * next + j] = dcell * i * (1 - g * g);
            dgates[3 * next + j] = total * squashed[j] * o * (1 - o);
            dc[j] = dcell * f, dh[j] = 0;
        }
    } else if (net->cell == GRU) {
        const real *h_before = net->states + at.before, *candidate = net->cells + at.after;
        EACH_UNIT {
            real r = gates[j], z = gates[next + j], n = gates[2 * next + j];
            real total = dh[j] + dy[j], dn = total * (1 - z) * (1 - n * n);
            dgates[j] = drecurrent[j] = dn * candidate[j] * r * (1 - r);
            dgates[next + j] = drecurrent[next + j] = total * (h_before[j] - n) * z * (1 - z);
            dgates[2 * next + j] = dn, drecurrent[2 * next + j] = dn * r;
            dh[j] = total * z;
        }
    } else if (net->cell == RNN_TANH) {
        EACH_UNIT dgates[j] = (dh[j] + dy[j]) * (1 - h[j] * h[j]), dh[j] = 0;
    } else {
        EACH_UNIT dgates[j] = h[j] <= 0 ? 0 : dh[j] + dy[j], dh[j] = 0;
    }
}

/* Going back takes one turn more, for the gradient of the initial state. */
INLINE int64_t turns_of(const job *net) { return net->steps + net->backward; }

INLINE int64_t step_at(const job *net, int64_t turn) {
    return net->reverse != net->backward ? net->steps - 1 - turn : turn;
}

/* The cells leave memory idle, so each fetches what the same sample's next block will use. */
static void fetch_next(const job *net, int64_t turn, int64_t row, int64_t unit) {
    if ((unit += UNITS) >= net->hidden) unit = 0, turn++;
    if (turn >= net->steps || !net->fetches) return;
    place at = place_of(net, step_at(net, turn), row, unit);
    int64_t slot = net->backward ? at.before : at.after;
    for (int64_t gate = at.gates; gate < at.gates + net->width; gate += net->hidden) {
        fetch(net->gates + gate, at.count);
        if (net->backward) fetch(net->dprojected + gate, at.count);
    }
    fetch(net->y + at.y, at.count);
    if (net->cells) fetch(net->cells + slot, at.count);
    if (!net->backward) fetch(net->states + slot, at.count);
}

static void run_block(const job *net, int64_t turn, int64_t top, int64_t unit, int thread) {
    int64_t rows = cs_min(net->rows, net->batch - top), count = cs_min(UNITS, net->hidden - unit);
    int64_t step = step_at(net, turn);
    real *sums = cs_scratch_of(net->scratch, thread);
    int options = net->has_far_weights ? FETCH_NEXT : 0;
    if (!net->backward) {
        matrix h = {net->states + place_of(net, step, top, 0).before, net->hidden, 1};
        for (int64_t gate = 0; gate < net->gate_count; gate++)
            multiply_packed(sums + gate * UNITS, SUMS_STRIDE, h, rows, packed_at(net, gate, unit),
                            net->hidden, net->hidden, count, options);
        for (int64_t i = 0; i < rows; i++) {
            fetch_next(net, turn, top + i, unit);
            apply_cell(net, place_of(net, step, top + i, unit), sums + i * SUMS_STRIDE);
        }
        return;
    }
    if (turn) {
        int64_t later = place_of(net, step_at(net, turn - 1), top, 0).gates;
        multiply_packed(sums, SUMS_STRIDE, (matrix){net->drecurrent + later, net->width, 1}, rows,
                        packed_at(net, 0, unit), net->width, net->width, count, options);
    }
    for (int64_t i = 0; i < rows; i++, sums += SUMS_STRIDE) {
        real *dh = net->dh + (top + i) * net->hidden + unit;
        if (turn)
            INDEPENDENT_FOR (int64_t j = 0; j < count; j++) dh[j] += sums[j];
        fetch_next(net, turn, top + i, unit);
        if (turn < net->steps) apply_cell_gradient(net, place_of(net, step, top + i, unit));
    }
}

static void run_samples(void *data, int64_t task, int thread) {
    const job *net = data;
    for (int64_t turn = 0; turn < turns_of(net); turn++)
        for (int64_t unit = 0; unit < net->hidden; unit += UNITS)
            run_block(net, turn, task * net->rows, unit, thread);
}

static void run_units(void *data, int64_t task, int thread) {
    const job *net = data;
    for (int64_t top = 0; top < net->batch; top += net->rows)
        run_block(net, net->turn, top, task * UNITS, thread);
}

static int64_t plan(const cs_launch *launch) { return lay_out(&(job){0}, launch); }

/* Samples are independent, so threads that each take some never wait for one another. With too few
 * for that, or weights too large for each to read them all, the threads share out the units and
 * meet after every step. No sum depends on which. */
static void run(cs_launch *launch) {
    job net;
    lay_out(&net, launch);
    for (int64_t row = 0; net.lengths && row < net.batch; row++)
        if (net.lengths[row] < 0 || net.lengths[row] > net.steps) {
            launch->faulted = 1, launch->fault_value = net.lengths[row];
            return;
        }
    int64_t products = cs_max(net.batch, FEWER_ROWS) * net.hidden * net.width;
    int threads = products * net.steps < SEQUENCE_PRODUCTS ? 1 : launch->threads;
    cs_parallel(threads, net.unit_blocks, pack_block, &net);
    int is_large =
        threads > 1 && net.hidden * net.width >= LARGE_WEIGHTS && net.unit_blocks >= 4 * threads;
    int has_few = net.batch < 2 * TILE_ROWS * threads && net.unit_blocks > 1;
    if (is_large || (has_few && products >= STEP_PRODUCTS)) {
        net.rows = even_piece(net.batch, MOST_ROWS, 2);
        for (net.turn = 0; net.turn < turns_of(&net); net.turn++)
            cs_parallel(threads, net.unit_blocks, run_units, &net);
    } else {
        net.fetches = 1;
        int64_t tasks = cs_round_up(cs_ceil_div(net.batch, MOST_ROWS), threads);
        net.rows = cs_round_up(cs_ceil_div(net.batch, tasks), 2);
        cs_parallel(threads, cs_ceil_div(net.batch, net.rows), run_samples, &net);
    }
}

const cs_kernel OF_REAL(recurrence)[] = {
    {"recurrence", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, NULL, "TTTTTlT"},
    {"recurrence_gradient", REAL_DTYPE, CS_FLUSHES_DENORMALS, plan, run, "backward", "TTTTTTTTTl"},
    {0},
};
