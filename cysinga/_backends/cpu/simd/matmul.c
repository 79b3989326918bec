/* float32 matrix products, in which the bias and the epilogue cost no extra pass. */
#include "gemm.h"

enum { SMALL_PRODUCTS = 1 << 26, THIN = 128 }; /* past both, BLAS wins back what a call costs */
enum { C, A, B, BIAS, EPILOGUE, PREPARED = EPILOGUE + 2 };

/* Whether BLAS may have wider or better-used vectors than this variant. */
static int blas_may_be_quicker(void) {
#if defined(__AVX2__)
    return CS_VECTOR_BYTES < 64 && __builtin_cpu_supports("avx512f");
#else
    return 1;
#endif
}

static product product_of(const cs_launch *launch, const cs_view *a, const cs_view *b) {
    const int64_t *down = a->strides + a->ndim - 2, *across = b->strides + b->ndim - 2;
    product p = {a->shape[a->ndim - 2],
                 b->shape[b->ndim - 1],
                 a->shape[a->ndim - 1],
                 {(const float *)a->data, plain_axis(down[0]), plain_axis(down[1])},
                 {(const float *)b->data, plain_axis(across[1]), plain_axis(across[0])},
                 .threads = launch->threads};
    p.int16 = int16_pays(launch->precision, p.m, p.n, p.k);
    return p;
}

/* Returns the workspace needed. Without `memory`, that is all it does. */
static int64_t multiply(const cs_launch *launch, char *memory) {
    const cs_view *views = launch->views;
    product p = product_of(launch, views + A, views + B);
    int is_large = (double)p.m * p.n * p.k > SMALL_PRODUCTS && cs_min(p.m, p.n) > THIN;
    if (p.m <= 1 || p.n <= 1 || (is_large && !p.int16 && blas_may_be_quicker())) return CS_DECLINE;
    p.c = (float *)views[C].data, p.c_rows = plain_axis(views[C].strides[views->ndim - 2]);
    p.bias = (const float *)views[BIAS].data, p.after = epilogue_of(launch, EPILOGUE);
    p.batches = views, p.b_is_packed = launch->operands > PREPARED;
    if (p.b_is_packed) p.b.data = (const float *)views[PREPARED].data;
    cs_arena arena = {memory};
    gemm(&p, &arena);
    return arena.used;
}

static int64_t plan(const cs_launch *launch) { return multiply(launch, NULL); }

static void run(cs_launch *launch) { multiply(launch, launch->workspace); }

/* Given an empty output, it asks for the size of the prepared matrix, as a workspace. */
static int64_t plan_preparation(const cs_launch *launch) {
    product p = product_of(launch, launch->views + 2, launch->views + 1);
    cs_arena arena = {0};
    int64_t floats = gemm_pack_b(&p, NULL, &arena);
    return cs_size(launch->views) ? arena.used : floats * (int64_t)sizeof(float);
}

static void prepare(cs_launch *launch) {
    product p = product_of(launch, launch->views + 2, launch->views + 1);
    gemm_pack_b(&p, (float *)launch->views[0].data, &(cs_arena){launch->workspace});
}

const cs_kernel OF_VARIANT(matmul)[] = {
    /* c <- a, b, bias (or None), optionally an epilogue, and after that optionally b prepared */
    {"matmul", CS_FLOAT32, 0, plan, run, NULL},
    /* prepared <- b, and an a of which only the shape is read */
    {"matmul_prepare", CS_FLOAT32, 0, plan_preparation, prepare, NULL},
    {0},
};
