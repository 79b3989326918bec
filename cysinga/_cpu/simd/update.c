/* The optimizers' updates, each in one pass. The tensors of a launch are dense and lie alike. */
#include "vector.h"

static void sgd_part(void *data, int64_t task, int thread) {
    const cs_launch *launch = data;
    real *value = (real *)launch->views[0].data, *velocity = (real *)launch->views[1].data;
    const real *gradient = (const real *)launch->views[2].data;
    const double *rates = (const double *)launch->views[3].data;
    real rate = (real)(rates[0] * launch->reals[0]), momentum = (real)rates[1];
    real decay = (real)launch->reals[1];
    int64_t end = cs_min((task + 1) * TASK_ELEMENTS, cs_size(&launch->views[0]));
    for (int64_t i = task * TASK_ELEMENTS; i < end; i += LANES) {
        vec old = load_first(value + i, end - i), step = load_first(gradient + i, end - i);
        if (decay != 0) step += decay * old;
        if (velocity) {
            step += momentum * load_first(velocity + i, end - i);
            store_first(velocity + i, step, end - i);
        }
        store_first(value + i, old - rate * step, end - i);
    }
}

/* value, velocity (or None) <- gradient, float64 [rate, momentum]. reals: rate factor, decay. */
static void run_sgd(cs_launch *launch) {
    int64_t tasks = cs_ceil_div(cs_size(&launch->views[0]), TASK_ELEMENTS);
    cs_parallel(launch->threads, tasks, sgd_part, launch);
}

const cs_kernel OF_REAL(update)[] = {
    {"sgd_update", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_sgd, NULL},
    {0},
};
