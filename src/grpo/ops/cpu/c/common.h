/* What the CPU kernels share. ../build.py builds them, and ../backend.py calls them.
 *
 * `real` is the type of the matrix work, and all other arithmetic is float32. Each kernel has a twin
 * in torch, which runs where there is no compiler. No sum depends on the number of threads.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(total, size) (((total) + (size) - 1) / (size))
#define PRAGMA(text) _Pragma(#text)
#define PARALLEL PRAGMA(omp parallel for schedule(dynamic, grain) num_threads(threads))
#define EACH(i, count) PRAGMA(omp simd) for (int64_t i = 0; i < (count); i++)
#define SUM(i, count) for (int64_t i = 0; i < (count); i++) /* our flags let it be vectorised */

typedef union { float value; uint32_t bits; } word;

/* Attention names its vectors, since compilers make scalar code of its loops. */
#define VECTOR(type, count) type __attribute__((vector_size(count * sizeof(type)), aligned(1), may_alias))
/* No wider than a register: GCC keeps a wider vector in memory, at a quarter of the speed. */
#if defined(LANES) /* a test sets it */
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define PAIR (2 * LANES)
typedef VECTOR(float, LANES) lanes;
typedef VECTOR(float, 4) quarter_lanes;

#ifdef BFLOAT16
typedef uint16_t real;
typedef VECTOR(uint32_t, LANES) word_lanes;
/* Of PAIR values, half 0 is the even ones and half 1 the odd ones, which takes no shuffle. */
#define HALF(x, half) ((lanes)(*(word_lanes *)(x) << (16 - 16 * half) & 0xffff0000))
#define PLACE(half, lane) (2 * lane + half)
INLINE float wide(real x) { return (word){.bits = (uint32_t)x << 16}.value; }
INLINE real narrow(float x) { /* to the nearest, and ties to even */
    uint32_t bits = (word){x}.bits;
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float real;
#define HALF(x, half) (*(lanes *)((x) + LANES * half))
#define PLACE(half, lane) (LANES * half + lane)
INLINE float wide(real x) { return x; }
INLINE real narrow(float x) { return x; }
#endif

/* e^x = 2^n e^r with |r| < 0.35, by Taylor's series. libm's expf would not be vectorised. */
INLINE float exponential(float x) {
    /* Below -60 it gives 0, since a later product near the smallest float would be slow. The choices
     * are made on bits: from a branch, GCC makes scalar code of the whole loop. */
    uint32_t low = -(uint32_t)(x < -60), high = -(uint32_t)(x > 87);
    x = (word){.bits = ((word){x}.bits & ~(low | high)) | ((word){87.f}.bits & high)}.value;
    word whole = {x * 1.44269504f + 12582912.f}; /* adding 1.5 * 2^23 rounds to n */
    float n = (int32_t)(whole.bits - 0x4b400000), r = x - n * 0.693147181f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * tail)));
    return series * (word){.bits = (whole.bits + 127) << 23 & ~low}.value;
}

INLINE void softmax(float *scores, int64_t count) {
    int32_t top = INT32_MIN; /* with a negative's bits flipped, floats order as integers do */
    SUM(j, count) {
        int32_t bits = (word){scores[j]}.bits, key = bits ^ (bits >> 31 & INT32_MAX);
        top = key > top ? key : top;
    }
    float most = (word){.bits = top ^ (top >> 31 & INT32_MAX)}.value, total = 0;
    EACH(j, count) scores[j] = exponential(scores[j] - most);
    SUM(j, count) total += scores[j];
    EACH(j, count) scores[j] *= 1 / total;
}

/* `grad` goes from that of weights = softmax(scale * scores) to that of the scores. */
INLINE void through_softmax(const float *weights, float *grad, int64_t count, float scale) {
    float mean = 0;
    SUM(j, count) mean += weights[j] * grad[j];
    EACH(j, count) grad[j] = scale * weights[j] * (grad[j] - mean);
}
