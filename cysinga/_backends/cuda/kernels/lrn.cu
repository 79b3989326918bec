/* Local response normalisation: y = x * s^-beta, with s = k + scale * (sum of nearby x^2). The
 * operands are dense and channels-last. */
#include "runs.cuh"

constexpr int THREADS = 256;

struct Response {
    i64 size;
    Divisor channels;
    int before, after; /* the window's reach */
    T scale, beta, k;
};

/* The distances from a channel to the ends of a window. */
struct Reach {
    int first, last;
};

DEVICE Reach reach_of(const Response &job, int channel, int before, int after) {
    return {-smaller(before, channel), smaller(after, (int)job.channels.value - 1 - channel)};
}

struct Powers {
    T factor, derivative; /* s^-beta and s^(-beta - 1) */
};

DEVICE Powers powers_at(const Response &job, const Item *__restrict__ x, int channel) {
    Reach reach = reach_of(job, channel, job.before, job.after);
    T sum = 0;
    for (int j = reach.first; j <= reach.last; j++) sum += x[j] * x[j];
    T s = job.k + job.scale * sum;
    if (job.beta == (T)0.75) {
        T root = 1 / sqrt(sqrt(s)), power = root * root * root;
        return {power, power * power * root};
    }
    T power = exp(-job.beta * log(s));
    return {power, power / s};
}

KERNEL(THREADS)
lrn(const Response job, Item *__restrict__ y, const Item *__restrict__ x) {
    FOR_EACH (i, job.size) {
        i64 pixel = i;
        y[i] = x[i] * powers_at(job, x + i, peel(pixel, job.channels)).factor;
    }
}

/* A block shares the terms of its own elements, and works out again those just beyond them. */
KERNEL(THREADS)
lrn_gradient(const Response job, Item *__restrict__ dx, const Item *__restrict__ x,
             const Item *__restrict__ dy) {
    __shared__ T terms[THREADS];
    i64 i = smaller((i64)blockIdx.x * THREADS + threadIdx.x, job.size - 1), pixel = i;
    int channel = peel(pixel, job.channels);
    Powers own = powers_at(job, x + i, channel);
    terms[threadIdx.x] = dy[i] * x[i] * own.derivative;
    __syncthreads();
    if (i % THREADS != threadIdx.x) return;
    Reach reach = reach_of(job, channel, job.after, job.before);
    T sum = 0;
    _Pragma("unroll 1") for (int j = reach.first; j <= reach.last; j++) {
        u32 other = threadIdx.x + j;
        sum += other < THREADS
                   ? terms[other]
                   : dy[i + j] * x[i + j] * powers_at(job, x + i + j, channel + j).derivative;
    }
    dx[i] = dy[i] * own.factor - 2 * job.beta * job.scale * sum * x[i];
}
