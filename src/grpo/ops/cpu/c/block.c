/* A block's small operators, as one loop each. */
#include "common.h"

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

/* out = x + share * change */
void add(int64_t threads, int64_t rows, int64_t width, double share, const float *x,
         const real *change, float *out) {
    const int64_t grain = 64;
    if (rows <= grain) threads = 1;
    PARALLEL for (int64_t r = 0; r < rows * width; r += width)
        EACH(i, width) out[r + i] = x[r + i] + (float)share * wide(change[r + i]);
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

/* [rows, width]: GELU in its form with tanh, as vision towers have it. It has no backward. */
void gelu(int64_t threads, int64_t rows, int64_t width, const real *x, real *out) {
    const int64_t grain = 8;
    PARALLEL for (int64_t r = 0; r < rows * width; r += width) EACH(i, width) {
        float value = wide(x[r + i]), inner = 1.59576912f * value * (1 + 0.044715f * value * value);
        out[r + i] = narrow(value / (1 + exponential(-inner)));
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

void softmax_back(int64_t threads, int64_t rows, int64_t queries, int64_t keys, double scale,
                  const real *mask, float *scores, float *grads) {
    const int64_t grain = 32;
    PARALLEL for (int64_t row = 0; row < rows; row++) {
        float *weights = scores + row * keys, *grad = grads + row * keys;
        const real *hidden = mask + row % queries * keys;
        EACH(j, keys) weights[j] = weights[j] * (float)scale + wide(hidden[j]);
        softmax(weights, keys);
        through_softmax(weights, grad, keys, scale);
    }
}
