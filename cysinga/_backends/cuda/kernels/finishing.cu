/* The second launch of a product that was cut into parts, or that cuBLAS made as one. */
#include "runs.cuh"
#include "teams.cuh"
#include "walk.cuh"

template <int N>
DEVICE void add_runs(i64 size, const Divisor &columns, int count, T *out, const T *parts,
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

/* For parts that lie like the output. A single part may be the output. */
KERNEL(256)
add_few_parts(i64 size, const Divisor columns, int count, T *out, const T *parts, const T *bias,
              const T *addend, bool relu, const T *gate) {
    if (columns.value % WIDE == 0 && fit_packs(out, parts, bias, addend, gate))
        add_runs<WIDE>(size, columns, count, out, parts, bias, {addend, relu, gate});
    else
        add_runs<1>(size, columns, count, out, parts, bias, {addend, relu, gate});
}

/* The walk's operands are the output, a part and the bias. */
KERNEL(TEAMS_THREADS)
add_parts(const Teams results, const Walk walk, i64 part_step, T *out, const T *parts,
          const T *bias, const T *addend, bool relu, const T *gate) {
    Member me = member_of(results);
    i64 at[3];
    locate(walk, me.team, at);
    Total total = 0;
    FOR_TERMS (part, me, results) total += parts[part * part_step + at[1]];
    Run<1> value = {(T)across_team(results, total)};
    if (!me.leads) return;
    if (bias) value.at[0] += bias[at[2]];
    write(out + at[0], finished(value, {addend, relu, gate}, at[0]));
}
