/* The optimizers' updates, each in one pass. The tensors of a launch are dense and have the same
 * layout. */
#include "scalar_math.h"

/* What multiplies the gradient: the last operand, a float64, unless that is None. */
static real factor_of(const cs_launch *launch) {
    const double *factor = (const double *)launch->views[launch->operands - 1].data;
    return factor ? (real)*factor : 1;
}

static void sgd_part(void *data, int64_t task, int thread) {
    const cs_launch *launch = data;
    real *value = (real *)launch->views[0].data, *velocity = (real *)launch->views[1].data;
    const real *gradient = (const real *)launch->views[2].data;
    const double *rates = (const double *)launch->views[3].data;
    real rate = (real)(rates[0] * launch->reals[0]), momentum = (real)rates[1];
    real decay = (real)launch->reals[1];
    int64_t nesterov = launch->ints[0];
    real factor = factor_of(launch);
    int64_t end = cs_min((task + 1) * TASK_ELEMENTS, cs_size(&launch->views[0]));
    for (int64_t i = task * TASK_ELEMENTS; i < end; i += LANES) {
        vec old = load_first(value + i, end - i), step = factor * load_first(gradient + i, end - i);
        if (decay != 0) step += decay * old;
        if (velocity) {
            vec moving = step + momentum * load_first(velocity + i, end - i);
            store_first(velocity + i, moving, end - i);
            step = nesterov ? step + momentum * moving : moving;
        }
        store_first(value + i, old - rate * step, end - i);
    }
}

/* value, velocity (or None) <- gradient, float64 [rate, momentum], factor.
 * ints: whether it is Nesterov's. reals: rate factor, decay. */
static void run_sgd(cs_launch *launch) {
    int64_t tasks = cs_ceil_div(cs_size(&launch->views[0]), TASK_ELEMENTS);
    cs_parallel(launch->threads, tasks, sgd_part, launch);
}

enum { ADAGRAD, RMSPROP, ADAM };

INLINE vec peak(vec a, vec b) {
    UNROLLED_FOR (int i = 0; i < LANES; i++) a[i] = a[i] < b[i] ? b[i] : a[i];
    return a;
}

static void adaptive_part(void *data, int64_t task, int thread) {
    const cs_launch *launch = data;
    real *value = (real *)launch->views[0].data, *squares = (real *)launch->views[1].data;
    real *velocity = (real *)launch->views[2].data, *extra = (real *)launch->views[3].data;
    const real *gradient = (const real *)launch->views[4].data;
    const double *rates = (const double *)launch->views[5].data;
    int64_t rule = launch->ints[0];
    double lr = rates[0] * launch->reals[0];
    real rate = (real)lr, momentum = (real)rates[1], rest = (real)(1 - rates[1]), unbias = 1;
    real kept = (real)rates[2], added = rule == ADAGRAD ? 1 : (real)(1 - rates[2]);
    real decay = (real)launch->reals[1], shrink = (real)(1 - lr * launch->reals[2]);
    real eps = (real)launch->reals[3];
    if (rule == ADAM) {
        double steps = (double)*(const int64_t *)launch->views[6].data;
        rate = (real)(lr / (1 - pow(rates[1], steps)));
        unbias = (real)(1 / sqrt(1 - pow(rates[2], steps)));
    }
    real factor = factor_of(launch);
    int64_t end = cs_min((task + 1) * TASK_ELEMENTS, cs_size(&launch->views[0]));
    for (int64_t i = task * TASK_ELEMENTS; i < end; i += LANES) {
        vec old = load_first(value + i, end - i), step = factor * load_first(gradient + i, end - i);
        if (decay != 0) step += decay * old;
        vec square = kept * load_first(squares + i, end - i) + added * step * step;
        store_first(squares + i, square, end - i);
        if (extra) {
            vec held = load_first(extra + i, end - i);
            held = rule == ADAM ? peak(square, held) : held + added * (step - held);
            store_first(extra + i, held, end - i);
            square = rule == ADAM ? held : peak(square - held * held, (vec){0});
        }
        if (rule == ADAM) {
            step = momentum * load_first(velocity + i, end - i) + rest * step;
            store_first(velocity + i, step, end - i);
        }
        step /= square_root(square) * unbias + eps;
        if (rule == RMSPROP && velocity) {
            step += momentum * load_first(velocity + i, end - i);
            store_first(velocity + i, step, end - i);
        }
        store_first(value + i, shrink * old - rate * step, end - i);
    }
}

/* value, squares, velocity, extra (either may be None) <- gradient, float64 [rate, momentum, share
 * of the squares that is kept], and for Adam the int64 number of this step, from 1; then the
 * factor. The extra is Adam's largest squares so far, or RMSProp's running mean of the gradient.
 * ints: the rule. reals: rate factor, decay in the gradient, decoupled decay, eps. */
static void run_adaptive(cs_launch *launch) {
    int64_t tasks = cs_ceil_div(cs_size(&launch->views[0]), TASK_ELEMENTS);
    cs_parallel(launch->threads, tasks, adaptive_part, launch);
}

const cs_kernel OF_REAL(update)[] = {
    {"sgd_update", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_sgd, NULL, "TTTdd"},
    {"adaptive_update", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_adaptive, NULL, "TTTTTdld"},
    {0},
};
