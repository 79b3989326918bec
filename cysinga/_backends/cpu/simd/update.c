/* The optimizers' updates, each in one pass. The tensors of a launch are dense and have the same
 * layout.
 *
 * A sparse update takes an embedding's gradient as `rows` and, in one more operand at the end, the
 * `slots` of embedding.c. It gives the bits of the dense update. */
#include "scalar_math.h"

enum { ADAGRAD, RMSPROP, ADAM };

typedef struct job job;

typedef void span_function(const job *work, int64_t first, int64_t count, const real *gradient);

struct job {
    span_function *update;
    real *value, *squares, *velocity, *extra;
    const real *gradient;
    const int64_t *slots;
    int64_t size, width, task_size;
    int rule, nesterov, ignores_idle_rows;
    real rate, momentum, decay, factor, rest, unbias, kept, added, shrink, eps;
};

/* So many streams, and divisions, leave the processor too few loads in flight. */
INLINE void fetch_ahead(const job *p, int64_t i, const real *gradient) {
    enum { AHEAD = 32 * LINE };
    fetch(p->value + i + AHEAD, 1), fetch(gradient + AHEAD, 1);
    if (p->squares) fetch(p->squares + i + AHEAD, 1);
    if (p->velocity) fetch(p->velocity + i + AHEAD, 1);
}

static void sgd_span(const job *work, int64_t first, int64_t count, const real *gradient) {
    const job p = *work;
    for (int64_t i = first; count > 0; i += LANES, gradient += LANES, count -= LANES) {
        fetch_ahead(&p, i, gradient);
        vec old = load_first(p.value + i, count), step = p.factor * load_first(gradient, count);
        if (p.decay != 0) step += p.decay * old;
        if (p.velocity) {
            vec moving = step + p.momentum * load_first(p.velocity + i, count);
            store_first(p.velocity + i, moving, count);
            step = p.nesterov ? step + p.momentum * moving : moving;
        }
        vec updated = old - p.rate * step; /* which would flush a denormal weight */
        store_first(p.value + i, p.ignores_idle_rows ? pick(step == 0, old, updated) : updated,
                    count);
    }
}

INLINE vec peak(vec a, vec b) {
    UNROLLED_FOR (int i = 0; i < LANES; i++) a[i] = a[i] < b[i] ? b[i] : a[i];
    return a;
}

static void adaptive_span(const job *work, int64_t first, int64_t count, const real *gradient) {
    const job p = *work;
    for (int64_t i = first; count > 0; i += LANES, gradient += LANES, count -= LANES) {
        fetch_ahead(&p, i, gradient);
        vec old = load_first(p.value + i, count), step = p.factor * load_first(gradient, count);
        if (p.decay != 0) step += p.decay * old;
        vec square = p.kept * load_first(p.squares + i, count) + p.added * step * step;
        store_first(p.squares + i, square, count);
        if (p.extra) {
            vec held = load_first(p.extra + i, count);
            held = p.rule == ADAM ? peak(square, held) : held + p.added * (step - held);
            store_first(p.extra + i, held, count);
            square = p.rule == ADAM ? held : peak(square - held * held, (vec){0});
        }
        if (p.rule == ADAM) {
            step = p.momentum * load_first(p.velocity + i, count) + p.rest * step;
            store_first(p.velocity + i, step, count);
        }
        step /= square_root(square) * p.unbias + p.eps;
        if (p.rule == RMSPROP && p.velocity) {
            step += p.momentum * load_first(p.velocity + i, count);
            store_first(p.velocity + i, step, count);
        }
        store_first(p.value + i, p.shrink * old - p.rate * step, count);
    }
}

static void update_part(void *data, int64_t task, int thread) {
    const job *work = data;
    int64_t first = task * work->task_size, end = cs_min(first + work->task_size, work->size);
    if (!work->slots) {
        work->update(work, first, end - first, work->gradient + first);
        return;
    }
    for (const int64_t *slot = work->slots + first / work->width; first < end;
         first += work->width, slot++)
        if (*slot || !work->ignores_idle_rows)
            work->update(work, first, work->width, work->gradient + *slot * work->width);
}

#define OPERAND(index) ((real *)launch->views[index].data)

/* What both kernels share. The factor of the gradient is a float64, or None. A negative one skips
 * the step. */
static job job_of(const cs_launch *launch, span_function *update, int factor_operand) {
    const double *rates = (const double *)OPERAND(launch->outputs + 1);
    const double *factor = (const double *)OPERAND(factor_operand);
    job work = {update, OPERAND(0), .gradient = OPERAND(launch->outputs),
                .size = cs_size(launch->views), .task_size = TASK_ELEMENTS};
    work.rate = (real)(rates[0] * launch->reals[0]), work.momentum = (real)rates[1];
    work.decay = (real)launch->reals[1], work.factor = factor ? (real)*factor : 1;
    if (launch->table) {
        work.slots = (const int64_t *)OPERAND(factor_operand + 1);
        work.width = launch->views[0].shape[1];
        work.task_size = cs_round_up(TASK_ELEMENTS, work.width);
    }
    if (work.factor < 0) work.size = 0;
    return work;
}

/* value, velocity (or None) <- gradient, float64 [rate, momentum], factor.
 * ints: whether it is Nesterov's. reals: rate factor, decay. */
static void run_sgd(cs_launch *launch) {
    job work = job_of(launch, sgd_span, 4);
    work.velocity = OPERAND(1), work.nesterov = (int)launch->ints[0];
    work.ignores_idle_rows = !work.velocity && work.decay == 0 && isfinite(work.rate * work.factor);
    cs_parallel(launch->threads, cs_ceil_div(work.size, work.task_size), update_part, &work);
}

/* value, squares, velocity, extra (either may be None) <- gradient, float64 [rate, momentum, share
 * of the squares that is kept], and for Adam the int64 number of this step, from 1; then the
 * factor. The extra is Adam's largest squares so far, or RMSProp's running mean of the gradient.
 * ints: the rule. reals: rate factor, decay in the gradient, decoupled decay, eps. */
static void run_adaptive(cs_launch *launch) {
    job work = job_of(launch, adaptive_span, 7);
    const double *rates = (const double *)OPERAND(5), lr = rates[0] * launch->reals[0];
    work.squares = OPERAND(1), work.velocity = OPERAND(2), work.extra = OPERAND(3);
    work.rule = (int)launch->ints[0], work.rest = (real)(1 - rates[1]), work.unbias = 1;
    work.kept = (real)rates[2], work.added = work.rule == ADAGRAD ? 1 : (real)(1 - rates[2]);
    work.shrink = (real)(1 - lr * launch->reals[2]), work.eps = (real)launch->reals[3];
    if (work.rule == ADAM) {
        double steps = (double)*(const int64_t *)OPERAND(6);
        work.rate = (real)(lr / (1 - pow(rates[1], steps)));
        work.unbias = (real)(1 / sqrt(1 - pow(rates[2], steps)));
    }
    cs_parallel(launch->threads, cs_ceil_div(work.size, work.task_size), update_part, &work);
}

const cs_kernel OF_REAL(update)[] = {
    {"sgd_update", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_sgd, NULL, "TTTdd"},
    {"adaptive_update", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_adaptive, NULL, "TTTTTdld"},
    {"sparse_sgd_update", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_sgd, "sparse", "TTTddl"},
    {"sparse_adaptive_update", REAL_DTYPE, CS_FLUSHES_DENORMALS, NULL, run_adaptive, "sparse",
     "TTTTTdldl"},
    {0},
};
