/* A block's small operators as one loop each, for CPUs. kernels.py builds and calls them.
 *
 * `real` is the type of the matrix work, and all arithmetic here is float32. Each has a twin in
 * torch, which runs where there is no compiler. No sum depends on the number of threads.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define PARALLEL PRAGMA(omp parallel for schedule(dynamic, grain) num_threads(threads))
#define EACH(i, count) PRAGMA(omp simd) for (int64_t i = 0; i < (count); i++)
#define SUM(i, count) for (int64_t i = 0; i < (count); i++) /* our flags let it be vectorised */

typedef union { float value; uint32_t bits; } word;

/* Attention names its vectors, since compilers make scalar code of its loops. */
#define VECTOR(type, count) type __attribute__((vector_size(count * sizeof(type)), aligned(1), may_alias))
typedef VECTOR(float, 16) lanes;
typedef VECTOR(float, 8) half_lanes;
typedef VECTOR(float, 4) quarter_lanes;

#ifdef BFLOAT16
typedef uint16_t real;
typedef VECTOR(uint32_t, 16) word_lanes;
/* Of 32 values, half 0 is the even ones and half 1 the odd ones, which takes no shuffle. */
#define HALF(x, half) ((lanes)(*(word_lanes *)(x) << (16 - 16 * half) & 0xffff0000))
#define PLACE(half, lane) (2 * lane + half)
INLINE float wide(real x) { return (word){.bits = (uint32_t)x << 16}.value; }
INLINE real narrow(float x) { /* to the nearest, and ties to even */
    uint32_t bits = (word){x}.bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float real;
#define HALF(x, half) (*(lanes *)((x) + 16 * half))
#define PLACE(half, lane) (16 * half + lane)
INLINE float wide(real x) { return x; }
INLINE real narrow(float x) { return x; }
#endif

/* e^x = 2^n e^r with |r| < 0.35, by Taylor's series. libm's expf would not be vectorised. */
INLINE float exponential(float x) {
    float kept = x < -60 ? 0 : 1; /* a later product near the smallest float would be slow */
    x = x < -60 ? -60 : x > 87 ? 87 : x;
    word whole = {x * 1.44269504f + 12582912.f}; /* adding 1.5 * 2^23 rounds to n */
    float n = (int32_t)(whole.bits - 0x4b400000), r = x - n * 0.693147181f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)));
    return kept * series * (word){.bits = (whole.bits + 127) << 23}.value;
}

INLINE float inverse_rms(const float *x, int64_t width, float eps) {
    float squares = 0;
    SUM(i, width) squares += x[i] * x[i];
    return 1 / sqrtf(squares / width + eps);
}

/* [rows, width]: out = x / rms(x) * weight */
void norm(int64_t threads, int64_t rows, int64_t width, double eps, const float *x,
          const float *weight, real *out) {
    const int64_t grain = 64;
    if (rows <= grain) threads = 1;
    PARALLEL for (int64_t r = 0; r < rows * width; r += width) {
        float scale = inverse_rms(x + r, width, eps);
        EACH(i, width) out[r + i] = narrow(x[r + i] * scale * weight[i]);
    }
}

/* `weight_grads` starts at 0, and has a row for every 64 of x. */
void norm_back(int64_t threads, int64_t rows, int64_t width, double eps, const float *x,
               const float *weight, const real *grad, float *x_grad, float *weight_grads) {
    const int64_t grain = 64;
    PARALLEL for (int64_t row = 0; row < rows; row++) {
        int64_t r = row * width;
        float scale = inverse_rms(x + r, width, eps), along = 0;
        float *own = weight_grads + row / grain * width;
        SUM(i, width) along += wide(grad[r + i]) * weight[i] * x[r + i];
        along *= scale * scale / width;
        EACH(i, width) {
            x_grad[r + i] = scale * (wide(grad[r + i]) * weight[i] - along * x[r + i]);
            own[i] += wide(grad[r + i]) * x[r + i] * scale;
        }
    }
}

/* [rows, heads, size]: RoPE on the first `turned` heads. With a sign of -1 it is its own backward. */
void rotate(int64_t threads, int64_t rows, int64_t heads, int64_t turned, int64_t size, double sign,
            const float *cos, const float *sin, const real *x, real *out) {
    const int64_t grain = 64, half = size / 2;
    if (rows <= grain) threads = 1;
    PARALLEL for (int64_t row = 0; row < rows; row++) {
        int64_t at = row * heads * size;
        for (int64_t head = 0; head < turned; head++, at += size) EACH(i, half) {
            float a = wide(x[at + i]), b = wide(x[at + half + i]);
            float c = cos[row * size + i], s = (float)sign * sin[row * size + i];
            out[at + i] = narrow(a * c - b * s);
            out[at + half + i] = narrow(b * c + a * s);
        }
        EACH(i, (heads - turned) * size) out[at + i] = x[at + i];
    }
}

/* [rows, 2 * width] -> [rows, width]: silu(gate) * up */
void gated(int64_t threads, int64_t rows, int64_t width, const real *x, real *out) {
    const int64_t grain = 8;
    PARALLEL for (int64_t r = 0; r < rows * width; r += width) EACH(i, width) {
        float gate = wide(x[2 * r + i]), up = wide(x[2 * r + width + i]);
        out[r + i] = narrow(gate / (1 + exponential(-gate)) * up);
    }
}

void gated_back(int64_t threads, int64_t rows, int64_t width, const real *x, const real *grad,
                real *x_grad) {
    const int64_t grain = 8;
    PARALLEL for (int64_t r = 0; r < rows * width; r += width) EACH(i, width) {
        float gate = wide(x[2 * r + i]), up = wide(x[2 * r + width + i]);
        float open = 1 / (1 + exponential(-gate)), g = wide(grad[r + i]) * open;
        x_grad[2 * r + i] = narrow(g * up * (1 + gate * (1 - open)));
        x_grad[2 * r + width + i] = narrow(g * gate);
    }
}

/* What one query reads: `count` keys, each with its value at the same place in another table. */
typedef struct { const real *key, *value; } entry;

INLINE void softmax(float *scores, int64_t count) {
    int32_t top = INT32_MIN; /* with a negative's bits flipped, floats order as integers do */
    SUM(j, count) {
        int32_t bits = (word){scores[j]}.bits, key = bits ^ (bits >> 31 & INT32_MAX);
        top = key > top ? key : top;
    }
    float most = (word){.bits = top ^ (top >> 31 & INT32_MAX)}.value, total = 0;
    SUM(j, count) total += scores[j] = exponential(scores[j] - most);
    EACH(j, count) scores[j] *= 1 / total;
}

void softmax_back(int64_t threads, int64_t rows, int64_t queries, int64_t keys, double scale,
                  const real *mask, float *scores, float *grads) {
    const int64_t grain = 32;
    PARALLEL for (int64_t row = 0; row < rows; row++) {
        float *weights = scores + row * keys, *grad = grads + row * keys, mean = 0;
        const real *hidden = mask + row % queries * keys;
        EACH(j, keys) weights[j] = weights[j] * (float)scale + wide(hidden[j]);
        softmax(weights, keys);
        SUM(j, keys) mean += weights[j] * grad[j];
        EACH(j, keys) grad[j] = (float)scale * weights[j] * (grad[j] - mean);
    }
}

/* One query head. `scores` is room for `count` numbers. */
INLINE void attend(int64_t size, const real *query, float scale, float cap, const entry *seen,
                   int64_t count, float *scores, real *out) {
    int64_t whole = size / 32 * 32;
    for (int64_t j = 0; j < count; j++) {
        const real *key = seen[j].key;
        union { lanes all; half_lanes halves[2]; } sum = {0};
        for (int64_t i = 0; i < whole; i += 32)
            sum.all += HALF(query + i, 0) * HALF(key + i, 0) + HALF(query + i, 1) * HALF(key + i, 1);
        union { half_lanes all; quarter_lanes halves[2]; } eight = {sum.halves[0] + sum.halves[1]};
        quarter_lanes four = eight.halves[0] + eight.halves[1];
        float score = (four[0] + four[2]) + (four[1] + four[3]);
        for (int64_t i = whole; i < size; i++) score += wide(query[i]) * wide(key[i]);
        scores[j] = cap ? cap * tanhf(score * scale / cap) : score * scale;
    }
    softmax(scores, count);
    for (int64_t i = 0; i < whole; i += 32) {
        lanes first = {0}, second = {0};
        for (int64_t j = 0; j < count; j++) {
            first += scores[j] * HALF(seen[j].value + i, 0);
            second += scores[j] * HALF(seen[j].value + i, 1);
        }
        EACH(lane, 16) {
            out[i + PLACE(0, lane)] = narrow(first[lane]);
            out[i + PLACE(1, lane)] = narrow(second[lane]);
        }
    }
    for (int64_t i = whole; i < size; i++) {
        float total = 0;
        SUM(j, count) total += scores[j] * wide(seen[j].value[i]);
        out[i] = narrow(total);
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
        entry *seen = malloc((width + position + 1) * (sizeof(entry) + sizeof(float)));
        for (int64_t j = 0; j < width; j++) {
            int64_t age = ages[group * width + j] + position;
            if (age >= 0 && age < window)
                seen[count++] = (entry){shared + j * size, shared + context_half + j * size};
        }
        for (int64_t j = position < window ? 0 : position - window + 1; j <= position; j++)
            seen[count++] = (entry){mine + j * size, mine + own_half + j * size};
        for (int64_t h = head * fold; h < (head + 1) * fold; h++) {
            const real *q = query + row * query_stride + h * size;
            real *o = out + (row * heads * fold + h) * size;
            float *scores = (float *)(seen + count);
            if (size == 64) attend(64, q, scale, cap, seen, count, scores, o); /* unrolled */
            else attend(size, q, scale, cap, seen, count, scores, o);
        }
        free(seen);
    }
}
