/* Joining strided parts of any dtypes in one launch. The operands of the StridedIndex are the
 * output, the position along the joined axis, and each part as if it went on along the whole of
 * that axis. */
#include "convert.cuh"
#include "strided_index.cuh"

constexpr int MOST_PARTS = 11;

struct Parts {
    int out_dtype, dtype[MOST_PARTS];
    i64 end[MOST_PARTS];
};

KERNEL(256)
concatenate(const StridedIndex indexer, const Parts parts, void *out, const void *in0,
            const void *in1, const void *in2, const void *in3, const void *in4, const void *in5,
            const void *in6, const void *in7, const void *in8, const void *in9, const void *in10) {
    const void *in[] = {in0, in1, in2, in3, in4, in5, in6, in7, in8, in9, in10};
    FOR_EACH (i, indexer.size) {
        i64 at[2];
        locate(indexer, i, at);
        int part = 0;
        const void *data = in0;
        UNROLLED_FOR (int n = 1; n < MOST_PARTS; n++)
            if (at[1] >= parts.end[n - 1]) part = n, data = in[n];
        T value = load<T>(data, parts.dtype[part], offset_of(indexer, i, 2 + part));
        store(out, parts.out_dtype, at[0], value);
    }
}
