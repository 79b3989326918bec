/* Reaching elements through a tensor of offsets: the work behind fancy indexing. The operands of a
 * StridedIndex are the dense tensor, the offsets, and the tensor that is picked from. */
#include "strided_index.cuh"

/* An index out of range has this offset, and is skipped. A sum of offsets keeps the mark. */
constexpr i64 NOWHERE = -(1LL << 58);
DEVICE bool is_somewhere(i64 offset) { return offset > NOWHERE / 2; }

KERNEL(256)
to_offsets(i64 size, i64 length, i64 stride, i64 *offsets, const i64 *indices, i64 *faults,
           i64 ticket) {
    FOR_EACH (i, size) {
        i64 index = indices[i];
        bool is_inside = -length <= index && index < length;
        if (!is_inside) report(faults, ticket, index);
        offsets[i] = is_inside ? (index < 0 ? index + length : index) * stride : NOWHERE;
    }
}

KERNEL(256)
take(const StridedIndex indexer, T *values, const i64 *offsets, const T *source) {
    FOR_EACH (i, indexer.size) {
        i64 at[3];
        locate(indexer, i, at);
        i64 offset = offsets[at[1]];
        values[at[0]] = is_somewhere(offset) ? source[at[2] + offset] : 0;
    }
}

KERNEL(256)
find_places(const StridedIndex choices, i64 *places, const i64 *offsets) {
    FOR_EACH (i, choices.size) {
        i64 at[3];
        locate(choices, i, at);
        places[i] = at[2] + offsets[at[1]];
    }
}

enum { PUT, ADD, PROD, MAX, MIN };

DEVICE T combined(T old, T value, int action) {
    if (action == ADD) return (T)(old + value);
    if (action == PROD) return (T)(old * value);
    bool wins = action == PUT || value != value || (action == MAX ? value > old : value < old);
    return wins ? value : old;
}

/* Offsets may repeat. With the choices sorted by place, one thread makes all the writes to an
 * element, in index order: no atomics, and the same bits as on the CPU. */
KERNEL(256)
put(const StridedIndex choices, const StridedIndex riding, int action, T *target, const T *values,
    const i64 *places, const i64 *order) {
    FOR_EACH (i, choices.size * riding.size) {
        i64 next = i / riding.size, place = places[order[next]], at[3];
        if (!is_somewhere(place) || (next && places[order[next - 1]] == place)) continue;
        locate(riding, i % riding.size, at);
        T result = action == PUT ? 0 : target[place + at[2]];
        for (; next < choices.size && places[order[next]] == place; next++) {
            T value = values[at[0] + offset_of(choices, order[next], 0)];
            result = combined(result, value, action);
        }
        target[place + at[2]] = result;
    }
}
