/* The optimizers' updates, each in one pass. The tensors of a launch are dense and have the same
 * layout.
 *
 * The host hears of a bad label only later. Until then, no update changes anything. */
// nvrtc: --fmad=false
#include "runs.cuh"

struct State {
    T *value, *squares, *velocity, *extra;
    const T *gradient;
    T factor; /* of the gradient */
};

/* Calls step(value, square, velocity, extra, gradient) from element `first` on, N at a time. */
template <int N, class Step>
DEVICE void step_runs(i64 first, i64 end, const State &of, Step step) {
    FOR_EACH(i, (end - first) / N) {
        i64 at = first + i * N;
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
DEVICE void step_all(i64 size, const State &of, Step step) {
    i64 whole = fit_packs(of.value, of.squares, of.velocity, of.extra, of.gradient)
                    ? size / WIDE * WIDE
                    : 0;
    step_runs<WIDE>(0, whole, of, step);
    step_runs<1>(whole, size, of, step);
}

/* `rates` holds the learning rate and the momentum. */
KERNEL(256)
sgd_update(i64 size, bool nesterov, double rate_factor, T decay, T *values, T *velocities,
           const T *gradient, const double *rates, const double *factor, const i64 *faults) {
    if (has_faulted(faults)) return;
    T rate = rates[0] * rate_factor, momentum = rates[1];
    step_all(size, {values, nullptr, velocities, nullptr, gradient, factor ? (T)*factor : 1},
             [&](T &value, T &, T &velocity, T &, T step) {
                 if (decay != 0) step += decay * value;
                 if (velocities) {
                     velocity = step + momentum * velocity;
                     step = nesterov ? step + momentum * velocity : velocity;
                 }
                 value -= rate * step;
             });
}

enum { ADAGRAD, RMSPROP, ADAM };

/* After those, `rates` holds the share of the squares that is kept. `count` is Adam's, from 1. */
KERNEL(256)
adaptive_update(i64 size, int rule, double rate_factor, T decay, double decoupled_decay, T eps,
                T *values, T *squares, T *velocities, T *extras, const T *gradient,
                const double *rates, const i64 *count, const double *factor, const i64 *faults) {
    __shared__ T corrected[2];
    if (has_faulted(faults)) return;
    double lr = rates[0] * rate_factor;
    if (threadIdx.x == 0) { /* a power in double costs more than a thread's whole update */
        corrected[0] = rule == ADAM ? lr / (1 - pow(rates[1], (double)*count)) : lr;
        corrected[1] = rule == ADAM ? 1 / sqrt(1 - pow(rates[2], (double)*count)) : 1;
    }
    __syncthreads();
    T rate = corrected[0], unbias = corrected[1], momentum = rates[1], rest = 1 - rates[1];
    T kept = rates[2], added = rule == ADAGRAD ? 1 : 1 - rates[2],
      shrink = 1 - lr * decoupled_decay;
    State state = {values, squares, velocities, extras, gradient, factor ? (T)*factor : 1};
    step_all(size, state, [&](T &value, T &square, T &velocity, T &extra, T step) {
        if (decay != 0) step += decay * value;
        square = kept * square + added * step * step;
        T spread = square;
        if (extras && rule == ADAM) spread = extra = square < extra ? extra : square;
        if (extras && rule == RMSPROP) {
            extra += added * (step - extra);
            spread -= extra * extra;
            if (spread < 0) spread = 0;
        }
        if (rule == ADAM) step = velocity = momentum * velocity + rest * step;
        step /= sqrt(spread) * unbias + eps;
        if (rule == RMSPROP && velocities) step = velocity = step + momentum * velocity;
        value = shrink * value - rate * step;
    });
}
