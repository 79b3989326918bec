/* Everything that one instruction-set variant provides. */
#include "vector.h"

#define TEXT_(name) #name
#define TEXT(name) TEXT_(name)
#define BOTH(name) OF_VARIANT(name##_float), OF_VARIANT(name##_double)
#define FAMILIES(EACH)                                                                        \
    EACH(pooling), EACH(lrn), EACH(batch_norm), EACH(softmax), EACH(update), EACH(random),    \
        EACH(layer_norm), EACH(recurrence), EACH(attention), EACH(resample), EACH(embedding), \
        EACH(cached_attention)
#define ARRAYS(name) OF_VARIANT(name##_float)[], OF_VARIANT(name##_double)[]

extern const cs_kernel FAMILIES(ARRAYS), OF_VARIANT(convolution)[], OF_VARIANT(matmul)[],
    OF_VARIANT(quantized)[];
extern const cs_row OF_VARIANT(rows)[];
extern const cs_loop *const OF_VARIANT(casts)[];
extern const cs_reducer ARRAYS(reducers), OF_VARIANT(reducers_uint8)[],
    OF_VARIANT(reducers_int32)[], OF_VARIANT(reducers_int64)[];

const cs_variant OF_VARIANT(variant) = {
    .name = TEXT(CS_VARIANT),
    .rows = OF_VARIANT(rows),
    .kernels = (const cs_kernel *const[]){FAMILIES(BOTH), OF_VARIANT(convolution),
                                          OF_VARIANT(matmul), OF_VARIANT(quantized), NULL},
    .casts = OF_VARIANT(casts),
    .reducers =
        (const cs_reducer *const[CS_DTYPES]){
            [CS_UINT8] = OF_VARIANT(reducers_uint8),
            [CS_INT32] = OF_VARIANT(reducers_int32),
            [CS_INT64] = OF_VARIANT(reducers_int64),
            [CS_FLOAT32] = OF_VARIANT(reducers_float),
            [CS_FLOAT64] = OF_VARIANT(reducers_double),
        },
    .transpose = OF_VARIANT(transpose),
};
