/* One step of a recurrent cell of kind CELL, with a thread for each unit of each sample. The
 * pointers are to that step. The launch contract is in _ops/recurrence.py. */

enum { RNN_TANH, RNN_RELU, GRU, LSTM };
constexpr int GATES = CELL == LSTM ? 4 : CELL == GRU ? 3 : 1;

struct Moment {
    i64 step, batch, hidden;
};

DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

KERNEL(256)
check_lengths(i64 batch, i64 steps, const i64 *lengths, i64 *faults, i64 ticket) {
    FOR_EACH (i, batch)
        if (lengths[i] < 0 || lengths[i] > steps) report(faults, ticket, lengths[i]);
}

/* `sums` is the state before the step times the weights. */
KERNEL(256)
cell(const Moment now, T *y, T *gates, T *h, T *c, const T *h_before, const T *c_before,
     const T *sums, const T *bias, const i64 *lengths) {
    FOR_EACH (i, now.batch * now.hidden) {
        i64 sample = i / now.hidden, unit = i % now.hidden;
        i64 first = sample * GATES * now.hidden + unit;
        if (lengths && now.step >= lengths[sample]) {
            h[i] = h_before[i], y[i] = 0;
            if (CELL == LSTM) c[i] = c_before[i];
            continue;
        }
        T gate[4], recurrent[4], state;
        UNROLLED_FOR (int g = 0; g < GATES; g++) {
            gate[g] = gates[first + g * now.hidden];
            recurrent[g] = sums[first + g * now.hidden] + bias[unit + g * now.hidden];
        }
        if constexpr (CELL == LSTM) {
            UNROLLED_FOR (int g = 0; g < GATES; g++)
                gate[g] = g == 2 ? tanh(gate[g] + recurrent[g]) : sigmoid(gate[g] + recurrent[g]);
            c[i] = gate[1] * c_before[i] + gate[0] * gate[2];
            state = gate[3] * tanh(c[i]);
        } else if constexpr (CELL == GRU) {
            UNROLLED_FOR (int g = 0; g < 2; g++) gate[g] = sigmoid(gate[g] + recurrent[g]);
            c[i] = recurrent[2];
            gate[2] = tanh(gate[2] + gate[0] * recurrent[2]);
            state = gate[2] + gate[1] * (h_before[i] - gate[2]);
        } else {
            T total = gate[0] + recurrent[0];
            state = CELL == RNN_TANH ? tanh(total) : total <= 0 ? 0 : total;
        }
        UNROLLED_FOR (int g = 0; g < GATES; g++) gates[first + g * now.hidden] = gate[g];
        h[i] = y[i] = state;
    }
}

/* `sums`, if given, is what the later step sent back through the weights. What does not pass
 * through them is carried in `dh` and `dc`. Without `dy`, the sums are only added to `dh`. */
KERNEL(256)
cell_gradient(const Moment now, T *dprojected, T *drecurrent, T *dh, T *dc, const T *sums,
              const T *dy, const T *gates, const T *h, const T *c, const T *h_before,
              const T *c_before, const i64 *lengths) {
    FOR_EACH (i, now.batch * now.hidden) {
        i64 sample = i / now.hidden, first = sample * GATES * now.hidden + i % now.hidden;
        T total = dh[i] + (sums ? sums[i] : 0), gate[4], dgate[4] = {}, reset = 0;
        if (!dy || (lengths && now.step >= lengths[sample])) {
            dh[i] = total;
            if (!dy) continue;
        } else {
            total += dy[i], dh[i] = 0;
            UNROLLED_FOR (int g = 0; g < GATES; g++) gate[g] = gates[first + g * now.hidden];
            if constexpr (CELL == LSTM) {
                T squashed = tanh(c[i]),
                  dcell = dc[i] + total * gate[3] * (1 - squashed * squashed);
                dgate[0] = dcell * gate[2] * gate[0] * (1 - gate[0]);
                dgate[1] = dcell * c_before[i] * gate[1] * (1 - gate[1]);
                dgate[2] = dcell * gate[0] * (1 - gate[2] * gate[2]);
                dgate[3] = total * squashed * gate[3] * (1 - gate[3]);
                dc[i] = dcell * gate[1];
            } else if constexpr (CELL == GRU) {
                reset = gate[0];
                dgate[2] = total * (1 - gate[1]) * (1 - gate[2] * gate[2]);
                dgate[0] = dgate[2] * c[i] * reset * (1 - reset);
                dgate[1] = total * (h_before[i] - gate[2]) * gate[1] * (1 - gate[1]);
                dh[i] = total * gate[1];
            } else {
                dgate[0] = CELL == RNN_TANH ? total * (1 - h[i] * h[i]) : h[i] <= 0 ? 0 : total;
            }
        }
        UNROLLED_FOR (int g = 0; g < GATES; g++) {
            dprojected[first + g * now.hidden] = dgate[g];
            if (CELL == GRU) drecurrent[first + g * now.hidden] = dgate[g] * (g == 2 ? reset : 1);
        }
    }
}
