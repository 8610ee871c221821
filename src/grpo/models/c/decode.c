/* Attention for one new token in each row. */
#include "common.h"

/* What one query reads: `count` keys, each with its value at the same place in another table. */
typedef struct { const real *key, *value; } entry;

enum { MOST_HEADS = 4 }; /* that go through the keys together */

/* From four partial sums for each key, and the values past the last whole 32, to weights. */
static void finish_scores(int heads, int64_t size, const real *query, float scale, float cap,
                          const entry *seen, int64_t count, const float *four, float *scores) {
    for (int h = 0; h < heads; h++, query += size, four += 4 * count, scores += count) {
        EACH(j, count) scores[j] = (four[4 * j] + four[4 * j + 2] + four[4 * j + 1] + four[4 * j + 3]) * scale;
        for (int64_t i = size / 32 * 32; i < size; i++)
            SUM(j, count) scores[j] += wide(query[i]) * wide(seen[j].key[i]) * scale;
        if (cap) SUM(j, count) scores[j] = cap * tanhf(scores[j] / cap);
        softmax(scores, count);
    }
}

/* `heads` queries on the same keys. `room` holds 5 * `count` + `size` numbers for each. */
INLINE void attend(int heads, int64_t size, const real *query, float scale, float cap,
                   const entry *seen, int64_t count, float *room, real *out) {
    const int64_t whole = size / 32 * 32;
    float *scores = room + 4 * heads * count, *q = scores + heads * count;
    for (int h = 0; h < heads; h++)
        for (int64_t i = h * size; i < h * size + whole; i += 32)
            *(lanes *)(q + i) = HALF(query + i, 0), *(lanes *)(q + i + 16) = HALF(query + i, 1);
    for (int64_t j = 0; j < count; j++) {
        union { lanes all; half_lanes halves[2]; } sums[MOST_HEADS] = {0};
        for (int64_t i = 0; i < whole; i += 32) {
            __builtin_prefetch(seen[j].value + i);
            lanes first = HALF(seen[j].key + i, 0), second = HALF(seen[j].key + i, 1);
            for (int h = 0; h < heads; h++)
                sums[h].all += *(lanes *)(q + h * size + i) * first + *(lanes *)(q + h * size + i + 16) * second;
        }
        for (int h = 0; h < heads; h++) {
            union { half_lanes all; quarter_lanes halves[2]; } eight = {sums[h].halves[0] + sums[h].halves[1]};
            *(quarter_lanes *)(room + 4 * (h * count + j)) = eight.halves[0] + eight.halves[1];
        }
    }
    finish_scores(heads, size, query, scale, cap, seen, count, room, scores);
    for (int64_t i = 0; i < whole; i += 32) {
        lanes sums[MOST_HEADS][2] = {0};
        for (int64_t j = 0; j < count; j++) {
            lanes first = HALF(seen[j].value + i, 0), second = HALF(seen[j].value + i, 1);
            for (int h = 0; h < heads; h++)
                sums[h][0] += scores[h * count + j] * first, sums[h][1] += scores[h * count + j] * second;
        }
        for (int h = 0; h < heads; h++) {
            lanes first = sums[h][0], second = sums[h][1];
            EACH(lane, 16) {
                out[h * size + i + PLACE(0, lane)] = narrow(first[lane]);
                out[h * size + i + PLACE(1, lane)] = narrow(second[lane]);
            }
        }
    }
    for (int h = 0; h < heads; h++)
        for (int64_t i = whole; i < size; i++) {
            float total = 0;
            SUM(j, count) total += scores[h * count + j] * wide(seen[j].value[i]);
            out[h * size + i] = narrow(total);
        }
}

/* One new token for each row, as GroupCache.decode. It also stores the token's key and value.
 *
 * query and out are [rows, heads, fold, size], and key and value [rows, heads, size]; the first three
 * have the given row strides. A context is [2, tables, heads, width, size], with `ages` [groups, width].
 * `own` is [2, slots, heads, room, size], and the new token goes to `position`.
 */
void decode(int64_t threads, int64_t rows, int64_t heads, int64_t fold, int64_t size, double scale,
            double cap, int64_t window, const real *query, int64_t query_stride, const real *key,
            int64_t key_stride, const real *value, int64_t value_stride, const int64_t *groups,
            const real *context, int64_t tables, int64_t width, const int64_t *ages, real *own,
            int64_t slots, int64_t room, int64_t position, real *out) {
    const int64_t grain = 2, context_half = tables * heads * width * size;
    const int64_t own_half = slots * heads * room * size;
    PARALLEL for (int64_t task = 0; task < rows * heads; task++) {
        int64_t row = task % rows, head = task / rows, group = groups[row], count = 0;
        const real *shared = context + (group % tables * heads + head) * width * size;
        real *mine = own + (row * heads + head) * room * size;
        EACH(i, size) {
            mine[position * size + i] = key[row * key_stride + head * size + i];
            mine[own_half + position * size + i] = value[row * value_stride + head * size + i];
        }
        const int64_t most = width + position + 1;
        entry *seen = malloc(most * sizeof(entry) + MOST_HEADS * (5 * most + size) * sizeof(float));
        for (int64_t j = 0; j < width; j++) {
            int64_t age = ages[group * width + j] + position;
            if (age >= 0 && age < window)
                seen[count++] = (entry){shared + j * size, shared + context_half + j * size};
        }
        for (int64_t j = position < window ? 0 : position - window + 1; j <= position; j++)
            seen[count++] = (entry){mine + j * size, mine + own_half + j * size};
        for (int64_t h = head * fold; h < (head + 1) * fold; h += MOST_HEADS) {
            const real *q = query + row * query_stride + h * size;
            real *o = out + (row * heads * fold + h) * size;
#define ATTEND(heads) case heads: attend(heads, size, q, scale, cap, seen, count, (float *)(seen + count), o); break
            switch (MIN(MOST_HEADS, (head + 1) * fold - h)) { ATTEND(1); ATTEND(2); ATTEND(3); ATTEND(4); }
        }
        free(seen);
    }
}
