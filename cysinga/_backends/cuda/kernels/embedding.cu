/* The gradient of an embedding. `order` sorts the tokens by id, so that one thread makes each
 * element of the table, in the tokens' order. An id that was out of range is in no row. */

/* Id i has the sorted tokens from bounds[i] to bounds[i + 1]. */
KERNEL(256)
find_bounds(i64 rows, i64 tokens, i64 *bounds, const i64 *ids, const i64 *order) {
    FOR_EACH (id, rows + 1) {
        i64 low = 0, high = tokens;
        while (low < high) {
            i64 middle = (low + high) / 2;
            if (ids[order[middle]] < id)
                low = middle + 1;
            else
                high = middle;
        }
        bounds[id] = low;
    }
}

KERNEL(256)
sum_tokens(i64 size, i64 features, i64 left_out, T *table, const T *dy, const i64 *bounds,
           const i64 *order) {
    FOR_EACH (i, size) {
        i64 id = i / features, feature = i - id * features;
        i64 end = id == left_out ? 0 : bounds[id + 1];
        double total = 0;
        _Pragma("unroll 4") for (i64 next = bounds[id]; next < end; next++) total +=
            dy[order[next] * features + feature];
        table[i] = total;
    }
}
