/* Reducers for the integer types. Sums and products are in 64 bits, and wrap. */
#include "vector.h"

#define PART int64_t
#define TOTAL integer
#define ROW PLAIN_ROW

#define T uint8_t
#define TYPED(name) OF_VARIANT(name##_uint8)
#include "reducers.h"

#define T int32_t
#define TYPED(name) OF_VARIANT(name##_int32)
#include "reducers.h"

#define T int64_t
#define TYPED(name) OF_VARIANT(name##_int64)
#include "reducers.h"
