/* Attention for one new token in each row. */
#include "common.h"

/* What one query reads: `count` keys, each with its value at the same place in another table. */
typedef struct { const real *key, *value; } entry;

enum { MOST_HEADS = 4 }; /* that go through the keys together */
enum { AHEAD = 6 };      /* keys */

/* Four partial sums of the lanes. */
INLINE quarter_lanes folded(lanes all) {
#if LANES == 16
    union { lanes all; VECTOR(float, 8) halves[2]; } sixteen = {all};
    union { VECTOR(float, 8) all; quarter_lanes halves[2]; } eight = {sixteen.halves[0] + sixteen.halves[1]};
    return eight.halves[0] + eight.halves[1];
#elif LANES == 8
    union { lanes all; quarter_lanes halves[2]; } eight = {all};
    return eight.halves[0] + eight.halves[1];
#else
    return all;
#endif
}

/* From four partial sums for each key, and the values past the last whole PAIR, to weights. */
static void finish_scores(int heads, int64_t size, const real *query, float scale, float cap,
                          const entry *seen, int64_t count, const float *four, float *scores) {
    for (int h = 0; h < heads; h++, query += size, four += 4 * count, scores += count) {
        EACH(j, count) scores[j] = (four[4 * j] + four[4 * j + 2] + four[4 * j + 1] + four[4 * j + 3]) * scale;
        for (int64_t i = size / PAIR * PAIR; i < size; i++)
            SUM(j, count) scores[j] += wide(query[i]) * wide(seen[j].key[i]) * scale;
        if (cap) SUM(j, count) scores[j] = cap * tanhf(scores[j] / cap);
        softmax(scores, count);
    }
}

/* `heads` queries on the same keys. `room` holds 5 * `count` + `size` numbers for each. */
INLINE void attend(int heads, int64_t size, const real *query, float scale, float cap,
                   const entry *seen, int64_t count, float *room, real *out) {
    const int64_t whole = size / PAIR * PAIR;
    float *scores = room + 4 * heads * count, *q = scores + heads * count;
    for (int h = 0; h < heads; h++)
        for (int64_t i = h * size; i < h * size + whole; i += PAIR)
            *(lanes *)(q + i) = HALF(query + i, 0), *(lanes *)(q + i + LANES) = HALF(query + i, 1);
    for (int64_t j = 0; j < count; j++) {
        lanes sums[MOST_HEADS] = {0};
        for (int64_t i = 0; i < whole; i += PAIR) {
            /* A row's tokens are scattered over the cache, so the CPU cannot foresee them. */
            const entry next = seen[MIN(j + AHEAD, count - 1)];
            for (size_t byte = 0; byte < PAIR * sizeof(real); byte += 64) {
                __builtin_prefetch((const char *)(next.key + i) + byte);
                __builtin_prefetch((const char *)(next.value + i) + byte, 0, 2);
            }
            lanes first = HALF(seen[j].key + i, 0), second = HALF(seen[j].key + i, 1);
            for (int h = 0; h < heads; h++)
                sums[h] += *(lanes *)(q + h * size + i) * first + *(lanes *)(q + h * size + i + LANES) * second;
        }
        for (int h = 0; h < heads; h++) *(quarter_lanes *)(room + 4 * (h * count + j)) = folded(sums[h]);
    }
    finish_scores(heads, size, query, scale, cap, seen, count, room, scores);
    for (int64_t i = 0; i < whole; i += PAIR) {
        lanes sums[MOST_HEADS][2] = {0};
        for (int64_t j = 0; j < count; j++) {
            lanes first = HALF(seen[j].value + i, 0), second = HALF(seen[j].value + i, 1);
            for (int h = 0; h < heads; h++)
                sums[h][0] += scores[h * count + j] * first, sums[h][1] += scores[h * count + j] * second;
        }
        for (int h = 0; h < heads; h++) {
            lanes first = sums[h][0], second = sums[h][1];
            EACH(lane, LANES) {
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

/* One new token for each row, as `paged_attention` in ops/attention.py.
 *
 * query and out are [rows, heads, fold, size], and key and value [rows, heads, size]; the first three
 * have the given row strides. `cache` is [heads, capacity, 2, size], and `slots` [rows, width].
 */
void decode(int64_t threads, int64_t rows, int64_t heads, int64_t fold, int64_t size, double scale,
            double cap, int64_t window, const real *query, int64_t query_stride, const real *key,
            int64_t key_stride, const real *value, int64_t value_stride, real *cache, int64_t capacity,
            const int64_t *slots, int64_t width, const int64_t *lengths, real *out) {
    /* First, since a row that is ahead of another reads that one's new token. */
    for (int64_t task = 0; task < rows * heads; task++) {
        int64_t row = task % rows, head = task / rows;
        real *last = cache + (head * capacity + slots[row * width + lengths[row] - 1]) * 2 * size;
        EACH(i, size) last[i] = key[row * key_stride + head * size + i];
        EACH(i, size) last[size + i] = value[row * value_stride + head * size + i];
    }
    const int64_t grain = 2;
    PARALLEL for (int64_t task = 0; task < rows * heads; task++) {
        const int64_t row = task % rows, head = task / rows, count = MIN(lengths[row], window);
        const int64_t *own = slots + row * width + lengths[row] - count;
        entry *seen = malloc(count * sizeof(entry) + MOST_HEADS * (5 * count + size) * sizeof(float));
        for (int64_t j = 0; j < count; j++) {
            const real *both = cache + (head * capacity + own[j]) * 2 * size;
            seen[j] = (entry){both, both + size};
        }
        for (int64_t h = head * fold; h < (head + 1) * fold; h += MOST_HEADS) {
            const real *q = query + row * query_stride + h * size;
            real *o = out + (row * heads * fold + h) * size;
#define ATTEND(heads) case heads: attend(heads, size, q, scale, cap, seen, count, (float *)(seen + count), o); break
            switch (MIN(MOST_HEADS, (head + 1) * fold - h)) { ATTEND(1); ATTEND(2); ATTEND(3); ATTEND(4); }
        }
        free(seen);
    }
}
