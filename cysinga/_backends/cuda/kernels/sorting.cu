/* A stable merge sort of each row, in which every element finds its own place. Runs of FIRST_RUN
 * are ranked by counting, and then each launch doubles their length by a binary search. */
#include "convert.cuh"

constexpr int FIRST_RUN = 32;

/* Keys compare as unsigned integers the way the values do, with NaN the largest. */
DEVICE u64 key_of(const void *x, int dtype, i64 at, bool descending) {
    const u64 sign = 1ULL << 63;
    u64 key = load<i64>(x, dtype, at);
    if (FLOAT_DTYPES >> dtype & 1) {
        double value = load<double>(x, dtype, at);
        u64 size = __double_as_longlong(value) & ~sign;
        key = value != value ? ~sign : value < 0 ? -size : size;
    }
    return descending ? ~(key ^ sign) : key ^ sign;
}

KERNEL(256)
rank_runs(i64 size, i64 length, int dtype, bool descending, u64 *keys, i64 *order, const void *x) {
    FOR_EACH (i, size) {
        i64 place = i % length, row = i - place, start = place - place % FIRST_RUN, rank = 0;
        u64 key = key_of(x, dtype, i, descending);
        for (i64 other = start; other < smaller(start + FIRST_RUN, length); other++) {
            u64 theirs = key_of(x, dtype, row + other, descending);
            rank += theirs < key || (theirs == key && other < place);
        }
        keys[row + start + rank] = key;
        order[row + start + rank] = place;
    }
}

KERNEL(256)
merge_runs(i64 size, i64 length, i64 run, u64 *new_keys, i64 *new_order, const u64 *keys,
           const i64 *order) {
    FOR_EACH (i, size) {
        i64 place = i % length, row = i - place, start = place - place % (2 * run);
        bool is_left = place < start + run;
        i64 first = is_left ? smaller(start + run, length) : start;
        i64 low = first, high = smaller(first + run, length);
        u64 key = keys[i];
        while (low < high) {
            i64 middle = (low + high) / 2;
            u64 theirs = keys[row + middle];
            if (theirs < key || (theirs == key && !is_left))
                low = middle + 1;
            else
                high = middle;
        }
        i64 to = row + (is_left ? place : place - run) + low - first;
        new_keys[to] = key;
        new_order[to] = order[i];
    }
}
