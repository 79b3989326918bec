/* The second launch of a product that was cut into parts, or that cuBLAS made as one.
 * A Part is a T or, if it is the output itself, an Item. */
#include "runs.cuh"
#include "thread_groups.cuh"
#include "strided_index.cuh"

template <int N>
DEVICE void add_runs(i64 size, const Divisor &columns, int count, Item *out, const Part *parts,
                     const T *bias, const Epilogue &after) {
    FOR_EACH (i, size / N) {
        i64 at = i * N, row = at;
        Run<N> total = read<N>(parts + at);
        _Pragma("unroll 4") for (int part = 1; part < count; part++)
            add_to(total, read<N>(parts + part * size + at));
        if (bias) add_to(total, read<N>(bias + peel(row, columns)));
        write(out + at, finished(total, after, at));
    }
}

/* For parts with the output's layout. A single part may be the output. */
KERNEL(256)
add_few_parts(i64 size, const Divisor columns, int count, const Part *parts, Item *out,
              const T *bias, const Item *addend, bool relu, const Item *mask) {
    if (columns.value % WIDE == 0 && fit_packs(out, parts, bias, addend, mask))
        add_runs<WIDE>(size, columns, count, out, parts, bias, {addend, relu, mask});
    else
        add_runs<1>(size, columns, count, out, parts, bias, {addend, relu, mask});
}

/* The indexer's operands are the output, a part and the bias. */
KERNEL(BLOCK_THREADS)
add_parts(const ThreadGroups results, const StridedIndex indexer, i64 part_stride,
          const Part *parts, Item *out, const T *bias, const Item *addend, bool relu,
          const Item *mask) {
    Member me = member_of(results);
    i64 at[3];
    locate(indexer, me.group, at);
    Total total = 0;
    FOR_TERMS (part, me, results) total += (T)parts[part * part_stride + at[1]];
    Run<1> value = {(T)group_reduce(results, total)};
    if (!me.leads) return;
    if (bias) value.at[0] += bias[at[2]];
    write(out + at[0], finished(value, {addend, relu, mask}, at[0]));
}
