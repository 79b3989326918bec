/* Sharing several tensors among the blocks of one launch, in slices of equal size. */

constexpr int SLICE_THREADS = 256;
constexpr int SLICE_BYTES = 16384;

struct Slice {
    int tensor;
    i64 first; /* in bytes */
};

/* `ends` counts the slices up to the end of each tensor. */
template <int MOST>
DEVICE Slice slice_of(const u32 (&ends)[MOST], int count) {
    int low = 0, high = count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (ends[middle] <= blockIdx.x)
            low = middle + 1;
        else
            high = middle;
    }
    return {low, (i64)(blockIdx.x - (low ? ends[low - 1] : 0)) * SLICE_BYTES};
}
