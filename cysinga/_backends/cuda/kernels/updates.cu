/* The optimizers' updates, each in one pass, for many parameters in a launch. The tensors of a
 * parameter are dense and have the same layout.
 *
 * The host hears of a bad label only later. Until then, no update changes anything. Nor does one
 * whose factor is negative. */
// nvrtc: --fmad=false
#include "runs.cuh"
#include "slices.cuh"

constexpr int MOST_PARAMETERS = 46; /* which fill the 4 KB that a kernel's arguments may take */

struct Parameters {
    Address addresses[MOST_PARAMETERS][6];
    i64 size[MOST_PARAMETERS];
    double rate_factor[MOST_PARAMETERS], decay[MOST_PARAMETERS], decoupled_decay[MOST_PARAMETERS];
    u32 ends[MOST_PARAMETERS];
};

enum { VALUE, SQUARES, VELOCITY, EXTRA, GRADIENT, COUNT };

/* A block's slice of one parameter. */
struct State {
    T *value, *squares, *velocity, *extra;
    const T *gradient;
    T factor; /* of the gradient */
    int size;
};

DEVICE State state_of(const Parameters &all, const Slice &slice, const double *factor) {
    auto at = [&](int role) {
        Address start = all.addresses[slice.tensor][role];
        return start ? (T *)pointer_at(start + slice.first) : nullptr;
    };
    int size =
        smaller<i64>(all.size[slice.tensor] * sizeof(T) - slice.first, SLICE_BYTES) / sizeof(T);
    return {at(VALUE), at(SQUARES), at(VELOCITY), at(EXTRA), at(GRADIENT), factor ? (T)*factor : 1,
            size};
}

/* Calls step(value, square, velocity, extra, gradient) from element `first` on, N at a time. */
template <int N, class Step>
DEVICE void step_runs(int first, int end, const State &of, Step step) {
    for (int at = first + threadIdx.x * N; at < end; at += SLICE_THREADS * N) {
        Run<N> value = read<N>(of.value + at), gradient = read<N>(of.gradient + at);
        Run<N> squares = of.squares ? read<N>(of.squares + at) : Run<N>{};
        Run<N> velocity = of.velocity ? read<N>(of.velocity + at) : Run<N>{};
        Run<N> extra = of.extra ? read<N>(of.extra + at) : Run<N>{};
        UNROLLED_FOR (int e = 0; e < N; e++)
            step(value.at[e], squares.at[e], velocity.at[e], extra.at[e],
                 of.factor * gradient.at[e]);
        write(of.value + at, value);
        if (of.squares) write(of.squares + at, squares);
        if (of.velocity) write(of.velocity + at, velocity);
        if (of.extra) write(of.extra + at, extra);
    }
}

template <class Step>
DEVICE void step_all(const State &of, Step step) {
    if (of.factor < 0) return;
    bool in_runs = fit_packs(of.value, of.squares, of.velocity, of.extra, of.gradient);
    int whole = in_runs ? of.size / WIDE * WIDE : 0;
    step_runs<WIDE>(0, whole, of, step);
    step_runs<1>(whole, of.size, of, step);
}

KERNEL(64)
count_steps(int count, const Parameters all, const bool *is_taken) {
    FOR_EACH (i, count) *(i64 *)pointer_at(all.addresses[i][COUNT]) += is_taken ? *is_taken : 1;
}

/* `rates` holds the learning rate and the momentum. */
KERNEL(SLICE_THREADS)
sgd_update(int count, const Parameters all, bool nesterov, const double *rates,
           const double *factor, const i64 *faults) {
    if (has_faulted(faults)) return;
    Slice slice = slice_of(all.ends, count);
    State state = state_of(all, slice, factor);
    T rate = rates[0] * all.rate_factor[slice.tensor], momentum = rates[1];
    T decay = all.decay[slice.tensor];
    step_all(state, [&](T &value, T &, T &velocity, T &, T step) {
        if (decay != 0) step += decay * value;
        if (state.velocity) {
            velocity = step + momentum * velocity;
            step = nesterov ? step + momentum * velocity : velocity;
        }
        value -= rate * step;
    });
}

enum { ADAGRAD, RMSPROP, ADAM };

/* After those, `rates` holds the share of the squares that is kept. Adam's COUNT starts at 1. */
KERNEL(SLICE_THREADS)
adaptive_update(int count, const Parameters all, int rule, T eps, const double *rates,
                const double *factor, const i64 *faults) {
    __shared__ T corrected[2];
    if (has_faulted(faults)) return;
    Slice slice = slice_of(all.ends, count);
    State state = state_of(all, slice, factor);
    double lr = rates[0] * all.rate_factor[slice.tensor];
    if (threadIdx.x < 2) { /* a power in double costs more than a thread's whole update */
        const i64 *steps = (const i64 *)pointer_at(all.addresses[slice.tensor][COUNT]);
        double bias = rule == ADAM ? 1 - pow(rates[1 + threadIdx.x], (double)*steps) : 1;
        corrected[threadIdx.x] = threadIdx.x ? 1 / sqrt(bias) : lr / bias;
    }
    __syncthreads();
    T rate = corrected[0], unbias = corrected[1], momentum = rates[1], rest = 1 - rates[1];
    T kept = rates[2], added = rule == ADAGRAD ? 1 : 1 - rates[2], decay = all.decay[slice.tensor];
    T shrink = 1 - lr * all.decoupled_decay[slice.tensor];
    step_all(state, [&](T &value, T &square, T &velocity, T &extra, T step) {
        if (decay != 0) step += decay * value;
        square = kept * square + added * step * step;
        T spread = square;
        if (state.extra && rule == ADAM) spread = extra = square < extra ? extra : square;
        if (state.extra && rule == RMSPROP) {
            extra += added * (step - extra);
            spread -= extra * extra;
            if (spread < 0) spread = 0;
        }
        if (rule == ADAM) step = velocity = momentum * velocity + rest * step;
        step /= sqrt(spread) * unbias + eps;
        if (rule == RMSPROP && state.velocity) step = velocity = step + momentum * velocity;
        value = shrink * value - rate * step;
    });
}
