/* Products with a vector, which would leave a tile nearly empty. A team makes each result. The
 * walk's operands are c, a, b and the bias. */
#include "runs.cuh"
#include "teams.cuh"
#include "walk.cuh"

constexpr int SHORT_SUM = 8; /* terms that are added in T: most cards are slow in double */

KERNEL(TEAMS_THREADS)
dots(const Teams results, const Walk walk, i64 a_step, i64 b_step, const T *__restrict__ a,
     const T *__restrict__ b, T *c, const T *bias, const T *addend, bool relu, const T *gate) {
    Member me = member_of(results);
    i64 at[4];
    locate(walk, me.team, at);
    Total total = 0;
    for (i64 k = me.first; k < me.end;) {
        T sum = 0;
        UNROLLED_FOR (int n = 0; n < SHORT_SUM; n++, k += results.size)
            if (k < me.end) sum += a[at[1] + k * a_step] * b[at[2] + k * b_step];
        total += sum;
    }
    Run<1> value = {(T)across_team(results, total)};
    if (!me.leads) return;
    if (bias) value.at[0] += bias[at[3]];
    write(c + blockIdx.y * results.count + at[0], finished(value, {addend, relu, gate}, at[0]));
}
