/* Attention over a prefix tree, as TreeAttention, with product.c's products. */
#include <string.h>

#include "common.h"
#include "product.h"

#define MULTIPLY(rows, columns, depth, a, b, out) product(1, rows, columns, depth, a, b, out, 0)

INLINE matrix narrow_rows(real *data, int64_t width) { return (matrix){data, width, 1, 0}; }
INLINE matrix wide_rows(float *data, int64_t width) { return (matrix){data, width, 1, 1}; }

INLINE void copy_rows(real *to, int64_t to_stride, const real *from, int64_t from_stride,
                      int64_t count, int64_t width) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, width * sizeof(real));
}

/* `query` is [count, heads, fold, size], for the nodes `queries`, and `key` and `value` are
 * [nodes, heads, size], each with the given row stride. `out` is shaped as `query`.
 *
 * With an `out_grad`, it is the backward pass: `out` gets the query's gradient, and those of the keys
 * and values are added to `grads`, which is [2, nodes, heads, size]. The result is 1 if memory ran out.
 */
int tree_attention(int64_t threads, int64_t count, int64_t heads, int64_t fold, int64_t size,
                   double scale, int64_t window, int64_t block, int64_t nodes,
                   const int64_t *queries, const int64_t *depths, const int64_t *ends,
                   const real *query, int64_t query_stride, const real *key, int64_t key_stride,
                   const real *value, int64_t value_stride, real *out, const real *out_grad,
                   float *grads) {
    const int64_t width = fold * size, out_stride = heads * width;
    int failed = 0;
    /* Ordered, so that gradients are summed in one order. */
    PRAGMA(omp parallel for ordered schedule(dynamic) num_threads(threads) reduction(| : failed))
    for (int64_t task = 0; task < PARTS(count, block) * heads; task++) {
        const int64_t head = task % heads, at = task / heads * block, own = MIN(block, count - at);
        const int64_t start = queries[at], stop = queries[at + own - 1] + 1, rows = own * fold;
        const int64_t most = PARTS(depths[start] + stop - start, 32) * 32;
        int64_t oldest = INT64_MAX, seen = 0;
        SUM(i, own) oldest = MIN(oldest, depths[queries[at + i]] - window);

        float *weights = aligned_alloc(64, 4 * (most * (2 * rows + 3 * size + 3) + 2 * rows * size));
        if (!weights) { failed = 1; continue; }
        float *score_grad = weights + rows * most, *key_grad = score_grad + rows * most;
        float *value_grad = key_grad + most * size;
        int32_t *node = (int32_t *)(value_grad + most * size), *end = node + most, *depth = end + most;
        real *k = (real *)(depth + most), *v = k + most * size, *q = v + most * size;
        real *o = q + rows * size, *o_grad = o + rows * size;

        /* The block reads itself, and the ancestors of its first node. */
        for (int64_t j = 0; j < stop; j = ends[j] > start ? j + 1 : ends[j])
            if (ends[j] > start && depths[j] > oldest)
                node[seen] = j, end[seen] = ends[j], depth[seen++] = depths[j];
        const int64_t keys = PARTS(seen, 32) * 32;
        for (int64_t j = seen; j < keys; j++) node[j] = end[j] = depth[j] = 0; /* nobody sees these */
        for (int64_t j = 0; j < keys; j++) {
            memcpy(k + j * size, key + node[j] * key_stride + head * size, size * sizeof(real));
            memcpy(v + j * size, value + node[j] * value_stride + head * size, size * sizeof(real));
        }
        copy_rows(q, width, query + at * query_stride + head * width, query_stride, own, width);
        const matrix Q = narrow_rows(q, size), K = narrow_rows(k, size), V = narrow_rows(v, size);
        const matrix O = narrow_rows(o, size), W = wide_rows(weights, keys);

        MULTIPLY(rows, keys, size, Q, transposed(K), W);
        for (int64_t row = 0; row < rows; row++) {
            const int32_t self = queries[at + row / fold], missed = MAX(depths[self] - window, -1);
            float *scores = weights + row * keys;
            EACH(j, keys) {
                int is_seen = (node[j] <= self) & (self < end[j]) & (depth[j] > missed);
                scores[j] = is_seen ? scores[j] * (float)scale : -INFINITY;
            }
            softmax(scores, keys);
        }
        if (out_grad) {
            copy_rows(o_grad, width, out_grad + at * out_stride + head * width, out_stride, own, width);
            const matrix dO = narrow_rows(o_grad, size), dS = wide_rows(score_grad, keys);
            MULTIPLY(rows, keys, size, dO, transposed(V), dS);
            for (int64_t r = 0; r < rows * keys; r += keys)
                through_softmax(weights + r, score_grad + r, keys, scale);
            MULTIPLY(rows, size, keys, dS, K, O);
            MULTIPLY(size, keys, rows, transposed(Q), dS, transposed(wide_rows(key_grad, size)));
            MULTIPLY(size, keys, rows, transposed(dO), W, transposed(wide_rows(value_grad, size)));
            PRAGMA(omp ordered) for (int64_t j = 0; j < seen; j++) EACH(i, size) {
                grads[(node[j] * heads + head) * size + i] += key_grad[j * size + i];
                grads[((nodes + node[j]) * heads + head) * size + i] += value_grad[j * size + i];
            }
        } else {
            MULTIPLY(rows, size, keys, W, V, O);
        }
        copy_rows(out + at * out_stride + head * width, out_stride, o, width, own, width);
        free(weights);
    }
    return failed;
}
