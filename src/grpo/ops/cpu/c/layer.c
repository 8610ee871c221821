/* A Block for a few rows, without a gradient: Python's calls would cost a third of a token's time.
 *
 * `hidden` is float32 [rows, width]. Weights are bfloat16 [out, in]. `first` and `second` are scratch.
 */
#include "block.c"
#include "product.h"

INLINE void linear(int64_t threads, int64_t rows, int64_t in, int64_t out, real *x, real *weight, real *y) {
    matmul(threads, rows, in, out, x, in, 1, weight, 1, in, y, 0, 0);
}

/* `out` is [rows, heads, size]: the queries, the keys and the values. */
void before_attention(int64_t threads, int64_t width, int64_t heads, int64_t turned, int64_t size,
                      double eps, const float *scale, real *qkv, int64_t rows, const float *hidden,
                      real *first, real *second, const float *cos, const float *sin, real *out) {
    norm(threads, rows, width, eps, hidden, scale, first);
    linear(threads, rows, width, heads * size, first, qkv, second);
    rotate(threads, rows, heads, turned, size, 1, cos, sin, second, out);
}

/* It changes `hidden` in place. */
void after_attention(int64_t threads, int64_t width, int64_t queries, int64_t inner, double share,
                     double eps, const float *scale, real *out, real *gate_up, real *down,
                     int64_t rows, float *hidden, real *first, real *second, real *attended) {
    linear(threads, rows, queries, width, attended, out, second);
    add(threads, rows, width, share, hidden, second, hidden);
    norm(threads, rows, width, eps, hidden, scale, first);
    linear(threads, rows, width, 2 * inner, first, gate_up, second);
    gated(threads, rows, inner, second, first);
    linear(threads, rows, inner, width, first, down, second);
    add(threads, rows, width, share, hidden, second, hidden);
}
