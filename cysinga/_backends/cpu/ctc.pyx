"""The forward-backward algorithm of CTC. `_ops/ctc.py` describes the launch."""

from cython cimport floating
from libc.math cimport INFINITY, exp, log
from libc.stdint cimport int64_t

from cysinga._backends.cpu.runtime cimport parallel, register
from cysinga._launch cimport CS_FLOAT32, CS_FLOAT64, cs_launch

cdef enum:
    LOSSES, GRADIENT, LOG_PROBS, TARGETS, INPUT_LENGTHS, TARGET_LENGTHS


cdef inline double log_sum(double a, double b, double c) noexcept nogil:
    if b > a:
        a, b = b, a
    if c > a:
        a, c = c, a
    if a == -INFINITY:
        return a + b + c
    return a + log(1 + exp(b - a) + (0 if c == -INFINITY else exp(c - a)))


cdef int64_t scratch_size(const cs_launch* launch) noexcept nogil:
    """A row of states for each step, one before them, and one for going back."""
    return (launch.views[LOG_PROBS].shape[0] + 2) * (2 * launch.views[TARGETS].shape[1] + 1) + 512


cdef void score(const cs_launch* launch, floating* losses, int64_t n, double* alpha) noexcept nogil:
    cdef const int64_t* shape = launch.views[LOG_PROBS].shape
    cdef int64_t steps = (<const int64_t*>launch.views[INPUT_LENGTHS].data)[n]
    cdef int64_t states = 2 * (<const int64_t*>launch.views[TARGET_LENGTHS].data)[n] + 1
    cdef int64_t stride = shape[1] * shape[2], blank = launch.ints[0], t, s, label
    cdef const int64_t* labels = <const int64_t*>launch.views[TARGETS].data
    cdef const floating* scores = <const floating*>launch.views[LOG_PROBS].data + n * shape[2]
    cdef floating* gradient = <floating*>launch.views[GRADIENT].data
    cdef double* row = alpha
    cdef double* beta = alpha + (steps + 1) * states
    cdef double total, share
    labels += n * launch.views[TARGETS].shape[1]

    for s in range(states):
        row[s] = -INFINITY if s else 0
    for t in range(steps):
        for s in range(states):
            label = labels[s // 2] if s % 2 else blank
            row[states + s] = scores[t * stride + label] + log_sum(
                row[s],
                row[s - 1] if s else -INFINITY,
                row[s - 2] if s % 2 and s > 1 and label != labels[s // 2 - 1] else -INFINITY,
            )
        row += states
    total = log_sum(row[states - 1], row[states - 2] if states > 1 else -INFINITY, -INFINITY)
    losses[n] = -total
    if gradient == NULL:
        return

    gradient += n * shape[2]
    for t in range(shape[0]):
        for s in range(shape[2]):
            gradient[t * stride + s] = 0
    for s in range(states):  # beta is of the steps after t
        beta[s] = 0 if s >= states - 2 else -INFINITY
    for t in range(steps - 1 if total != -INFINITY else -1, -1, -1):
        for s in range(states):
            label = labels[s // 2] if s % 2 else blank
            share = row[s] + beta[s] - total
            gradient[t * stride + label] -= 0 if share < -80 else exp(share)
            beta[s] += scores[t * stride + label]
        for s in range(states):
            beta[s] = log_sum(
                beta[s],
                beta[s + 1] if s + 1 < states else -INFINITY,
                beta[s + 2] if s % 2 and s + 2 < states and labels[s // 2] != labels[s // 2 + 1]
                else -INFINITY,
            )
        row -= states


cdef void score_sample(void* data, int64_t n, int thread) noexcept nogil:
    cdef const cs_launch* launch = <cs_launch*>data
    cdef double* alpha = <double*>launch.workspace + thread * scratch_size(launch)
    if launch.views[LOSSES].dtype == CS_FLOAT32:
        score(launch, <float*>launch.views[LOSSES].data, n, alpha)
    else:
        score(launch, <double*>launch.views[LOSSES].data, n, alpha)


cdef int64_t plan(const cs_launch* launch) noexcept nogil:
    return launch.threads * scratch_size(launch) * sizeof(double)


cdef void run(cs_launch* launch) noexcept nogil:
    parallel(launch.threads, launch.views[LOSSES].shape[0], score_sample, launch)


register(b"ctc", run, b"TTTlll", (CS_FLOAT32, CS_FLOAT64), plan)
