/* The softmax of attention, in place, with a team for each row of contiguous scores. The operands
 * of `path`, which goes through the rows, are the mask and the chances. */
#include "teams.cuh"
#include "walk.cuh"

struct Settings {
    i64 queries;
    int causal;
    T scale, dropout;
};

/* Scores become weights, after dropout. With `dscores`, which comes in as the gradient of those
 * weights, that becomes the gradient of the scores. */
KERNEL(TEAMS_THREADS)
weigh(const Teams rows, const Walk path, const Settings given, T *scores, T *dscores, const T *mask,
      const T *chances) {
    Member me = member_of(rows);
    i64 start = me.team * rows.terms, at[2];
    i64 seen = given.causal ? me.team % given.queries + 1 : rows.terms;
    locate(path, me.team, at);
    T *row = scores + start, gain = given.dropout < 1 ? 1 / (1 - given.dropout) : 0;
    auto kept = [&](i64 i) -> T { return chances && chances[at[1] + i] < given.dropout ? 0 : gain; };

    Total largest = -INFINITY, sum = 0, moment = 0;
    FOR_TERMS(i, me, rows) {
        row[i] = i < seen ? row[i] * given.scale + (mask ? mask[at[0] + i] : 0) : -INFINITY;
        largest = larger(largest, (Total)row[i]);
    }
    largest = across_team(rows, largest, true);
    T shift = largest == -INFINITY ? 0 : largest;
    FOR_TERMS(i, me, rows) {
        sum += row[i] = exp(row[i] - shift);
        if (dscores) moment += row[i] * (dscores[start + i] *= kept(i));
    }
    sum = across_team(rows, sum);
    T factor = sum == 0 ? 0 : 1 / sum, mean = dscores ? across_team(rows, moment) * factor : 0;
    FOR_TERMS(i, me, rows) {
        T weight = row[i] * factor;
        if (dscores) dscores[start + i] = weight * (dscores[start + i] - mean) * given.scale;
        row[i] = weight * kept(i);
    }
}
