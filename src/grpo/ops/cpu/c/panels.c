/* Float32 products of a few rows with a large weight, as in decoding.
 *
 * Reading the weight from memory takes about as long as the arithmetic. So it is stored in panels of
 * PAIR outputs, [inputs, PAIR] each, and the next panel is fetched while this one is multiplied.
 */
#include <string.h>

#include "common.h"

enum { MOST_ROWS = 6 }; /* their sums take 12 of AVX2's 16 registers */
enum { ROWS_AT_ONCE = 16 * MOST_ROWS }; /* that meet each panel, and stay in the cache meanwhile */

int64_t panel_width(int64_t threads) { return PAIR; }

/* `weight` is [outputs, inputs]. The last panel repeats its last output. */
void pack_panels(int64_t threads, int64_t outputs, int64_t inputs, const float *weight, float *panels) {
    const int64_t grain = 8;
    PARALLEL for (int64_t first = 0; first < outputs; first += PAIR)
        for (int64_t start = 0; start < inputs; start += 64)
            for (int64_t n = 0; n < PAIR; n++) {
                const float *row = weight + MIN(first + n, outputs - 1) * inputs;
                for (int64_t k = start; k < MIN(start + 64, inputs); k++)
                    panels[first * inputs + k * PAIR + n] = row[k];
            }
}

/* At each input it fetches from `ahead`, which moves on by `pace` bytes. */
INLINE void tile(int rows, int64_t outputs, int64_t inputs, int64_t columns, const float *x,
                 const float *panel, const char *ahead, int64_t pace, float *out) {
    lanes sums[MOST_ROWS][2] = {0};
    PRAGMA(GCC unroll 2)
    for (int64_t k = 0; k < inputs; k++, panel += PAIR, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        const lanes first = *(lanes *)panel, second = *(lanes *)(panel + LANES);
        for (int r = 0; r < rows; r++)
            sums[r][0] += x[r * inputs + k] * first, sums[r][1] += x[r * inputs + k] * second;
    }
    for (int r = 0; r < rows; r++) {
        float last[PAIR], *target = columns == PAIR ? out + r * outputs : last;
        *(lanes *)target = sums[r][0], *(lanes *)(target + LANES) = sums[r][1];
        if (target == last) memcpy(out + r * outputs, last, columns * sizeof(float));
    }
}

/* out [rows, outputs] = x [rows, inputs] @ weight.T */
void panel_product(int64_t threads, int64_t rows, int64_t outputs, int64_t inputs, const float *x,
                   const float *panels, float *out) {
    PRAGMA(omp parallel num_threads(threads))
    for (int64_t top = 0; top < rows; top += ROWS_AT_ONCE) {
        const int64_t count = MIN(ROWS_AT_ONCE, rows - top), tiles = PARTS(count, MOST_ROWS);
        const int64_t pace = PARTS(PAIR * sizeof(float), tiles);
        PRAGMA(omp for schedule(static) nowait)
        for (int64_t first = 0; first < outputs; first += PAIR) {
            const float *panel = panels + first * inputs;
            for (int64_t t = 0; t < tiles; t++) {
                const int64_t row = top + count * t / tiles, end = top + count * (t + 1) / tiles;
                const char *ahead = (const char *)(panel + PAIR * inputs) + t * pace * inputs;
#define TILE(n) case n: tile(n, outputs, inputs, MIN(PAIR, outputs - first), x + row * inputs, panel, ahead, pace, out + row * outputs + first); break
                switch (end - row) { TILE(1); TILE(2); TILE(3); TILE(4); TILE(5); TILE(6); }
            }
        }
    }
}
