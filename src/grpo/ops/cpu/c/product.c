/* Matrix products on Intel's AMX, whose registers are tiles of 16 lines of 64 bytes.
 *
 * oneDNN needs its own copy of the weights to decode, reads that at half the memory's speed, and
 * rounds its results to bfloat16. This reads both factors where they lie, a block at a time.
 */
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common.h"
#include "product.h"

#define LINES(i) PRAGMA(GCC unroll 16) for (int i = 0; i < 16; i++)
#define BARRIER __asm__ volatile("" ::: "memory") /* GCC does not know that tiles touch memory */

typedef __m512i tile[16];
typedef tile square[2]; /* 32 rows by 32 in depth, of a factor */
typedef tile sums[2][2]; /* 32 by 32 floats of the result */

/* A block of the result is up to SIDE by SIDE squares. All this fits a core's second cache. */
enum { SIDE = 12, CAPACITY = 240, FEW_ROWS = 256 };
static __thread struct blocks { square a[CAPACITY], b[CAPACITY]; sums out[SIDE * SIDE]; } scratch;

/* Linux gives a process the tiles only when it asks. */
int request_tiles(void) { return syscall(SYS_arch_prctl, 0x1023, 18) == 0; }

INLINE matrix from(matrix x, int64_t row, int64_t column) {
    x.data = (char *)x.data + (row * x.row_stride + column * x.column_stride) * (2 << x.is_wide);
    return x;
}

INLINE __mmask32 first(int64_t count) { return count < 32 ? (1u << count) - 1 : ~0u; }

/* The size of `parts` nearly equal parts, in whole squares. */
INLINE int64_t part_size(int64_t total, int64_t parts) { return 32 * PARTS(total, 32 * parts); }

/* 32 neighbours in memory, as bfloat16. Those outside the mask are 0. */
INLINE __m512i load(matrix x, __mmask32 mask) {
    const float *at = x.data;
    if (!x.is_wide) return _mm512_maskz_loadu_epi16(mask, at);
    __m512 low = _mm512_maskz_loadu_ps(mask, at), high = _mm512_maskz_loadu_ps(mask >> 16, at + 16);
    return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

INLINE void prefetch(matrix x) {
    for (int line = 0; line <= x.is_wide; line++) __builtin_prefetch((char *)x.data + 64 * line, 0, 2);
}

INLINE void store(matrix x, __mmask32 mask, __m512i left, __m512i right, int adds) {
    float *at = x.data;
    __m512 low = (__m512)left, high = (__m512)right;
    if (!x.is_wide) return _mm512_mask_storeu_epi16(at, mask, (__m512i)_mm512_cvtne2ps_pbh(high, low));
    if (adds) low += _mm512_maskz_loadu_ps(mask, at), high += _mm512_maskz_loadu_ps(mask >> 16, at + 16);
    _mm512_mask_storeu_ps(at, mask, low);
    _mm512_mask_storeu_ps(at + 16, mask >> 16, high);
}

/* Of 16 by 16 words: four times, zip the upper half of the lines with the lower. */
static void transpose(tile x) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    tile now, next;
    LINES(i) now[i] = x[i];
    PRAGMA(GCC unroll 4) for (int round = 0; round < 4; round++) {
        LINES(i) next[i] = _mm512_permutex2var_epi32(now[i / 2], i % 2 ? high : low, now[i / 2 + 8]);
        LINES(i) now[i] = next[i];
    }
    LINES(i) x[i] = now[i];
}

/* Copy [rows, depth] of x into squares, in the order of its memory. AMX sums over pairs that are
 * neighbours in depth. A line has 16 pairs of one row in a first factor, and one pair of 16 rows in
 * a second. */
INLINE void pack_as(int is_wide, int along_depth, matrix x, int64_t rows, int64_t depth,
                    int is_second, square *out) {
    const int64_t deep = PARTS(depth, 32);
    const int64_t outer = along_depth ? rows : depth, inner = along_depth ? depth : rows;
    union { uint16_t places[64]; __m512i halves[2]; } zip;
    SUM(i, 64) zip.places[i] = i / 2 + i % 2 * 32;
    x = (matrix){x.data, along_depth ? x.row_stride : x.column_stride, 1, is_wide};
    for (int64_t r = 0; r < outer; r += 32)
        for (int64_t c = 0; c < inner; c += 32) {
            tile *own = out[along_depth ? r / 32 * deep + c / 32 : c / 32 * deep + r / 32];
            LINES(i) {
                __m512i two[2];
                for (int64_t j = 0, line = r + 2 * i; j < 2; j++, line++) {
                    two[j] = load(from(x, line, c), line < outer ? first(inner - c) : 0);
                    prefetch(from(x, line + 32, c));
                }
                for (int j = 0; j < 2; j++)
                    if (along_depth) own[i / 8][i % 8 * 2 + j] = two[j];
                    else own[j][i] = _mm512_permutex2var_epi16(two[0], zip.halves[j], two[1]);
            }
            if (is_second == along_depth) transpose(own[0]), transpose(own[1]);
        }
}

static void pack(matrix x, int64_t rows, int64_t depth, int is_second, square *out) {
#define PACK(kind) case kind: return pack_as(kind / 2, kind % 2, x, rows, depth, is_second, out)
    switch (2 * x.is_wide + (x.column_stride == 1)) { PACK(0); PACK(1); PACK(2); PACK(3); }
}

/* A row of squares of the first factor. Its lines, and its squares, are so many bytes apart. */
typedef struct { const char *data; int64_t line, next; } panel;

/* out (+)= a @ a column of squares. Meanwhile it fetches 2 * `pace` lines of `coming` for each. */
INLINE void accumulate(panel a, const square *b, int64_t count, int is_first, int64_t columns,
                       sums out, const char *coming, int pace) {
    BARRIER;
    if (is_first) {
        _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    } else {
        _tile_loadd(0, out[0][0], 64); _tile_loadd(1, out[0][1], 64);
        _tile_loadd(2, out[1][0], 64); _tile_loadd(3, out[1][1], 64);
    }
    for (int64_t k = 0; k < count; k++, a.data += a.next) {
        for (int i = 0; i < pace; i++, coming += 64) __builtin_prefetch(coming, 0, 2);
        _tile_loadd(4, a.data, a.line); _tile_stream_loadd(6, b[k][0], 64);
        _tile_dpbf16ps(0, 4, 6);
        for (int i = 0; i < pace; i++, coming += 64) __builtin_prefetch(coming, 0, 2);
        _tile_loadd(5, a.data + 16 * a.line, a.line);
        _tile_dpbf16ps(2, 5, 6);
        if (columns <= 16) continue;
        _tile_stream_loadd(7, b[k][1], 64);
        _tile_dpbf16ps(1, 4, 7); _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, out[0][0], 64); _tile_stored(1, out[0][1], 64);
    _tile_stored(2, out[1][0], 64); _tile_stored(3, out[1][1], 64);
    BARRIER;
}

INLINE void write_out(sums x, int64_t rows, int64_t columns, matrix out, int adds) {
    if (out.column_stride == 1)
        for (int64_t i = 0; i < MIN(rows, 32); i++)
            store(from(out, i, 0), first(columns), x[i / 16][0][i % 16], x[i / 16][1][i % 16], adds);
    else
        for (int64_t i = 0; i < MIN(columns, 32); i++) {
            if (i % 16 == 0) transpose(x[0][i / 16]), transpose(x[1][i / 16]);
            store(from(out, 0, i), first(rows), x[0][i / 16][i % 16], x[1][i / 16][i % 16], adds);
        }
}

static void one_block(int64_t rows, int64_t columns, int64_t depth, matrix a, matrix b, matrix out,
                      int adds) {
    static const struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t lines[16]; }
        shapes = {1, .bytes = {[0 ... 7] = 64}, .lines = {[0 ... 7] = 16}};
    struct blocks *own = &scratch;
    const int in_place = a.column_stride == 1 && !a.is_wide && rows % 32 == 0 && depth % 32 == 0;
    const int64_t across = PARTS(columns, 32), down = in_place ? 0 : PARTS(rows, 32);
    const int64_t step = part_size(depth, PARTS(depth, CAPACITY / MAX(across, down) * 32));
    /* With few columns the memory is the limit, so each fetches its share of the next panel. */
    const int pace = in_place && step >= depth && across <= 8 ? PARTS(16, across) : 0;
    _tile_loadconfig(&shapes);
    for (int64_t k = 0; k < depth; k += step) {
        const int64_t count = MIN(step, depth - k), deep = PARTS(count, 32);
        const int is_last = k + count == depth;
        if (!in_place) pack(from(a, 0, k), rows, count, 0, own->a);
        pack(transposed(from(b, k, 0)), columns, count, 1, own->b);
        for (int64_t r = 0; r < rows; r += 32)
            for (int64_t c = 0; c < columns; c += 32) {
                panel lying = {from(a, r, k).data, 2 * a.row_stride, 64};
                panel packed = {(char *)own->a[r / 32 * deep], 64, sizeof(square)};
                const char *coming = (char *)from(a, r + 32, 0).data + 4 * c * deep * pace;
                sums *total = own->out + (step < depth ? r / 32 * SIDE + c / 32 : 0);
                if (is_last && out.column_stride == 1 && deep > 4) SUM(i, 32) prefetch(from(out, r + i, c));
                accumulate(in_place ? lying : packed, own->b + c / 32 * deep, deep, k == 0,
                           columns - c, *total, coming, pace);
                if (is_last) write_out(*total, rows - r, columns - c, from(out, r, c), adds);
            }
    }
    _tile_release();
}

void product(int64_t threads, int64_t rows, int64_t columns, int64_t depth, matrix a, matrix b,
             matrix out, int64_t adds) {
    const int64_t grain = 1, across = PARTS(columns, 32 * SIDE), width = part_size(columns, across);
    int64_t down = PARTS(rows, 32 * SIDE);
    while (down * across % threads && down * across < 4 * threads) down++;
    const int64_t height = part_size(rows, down);
    down = PARTS(rows, height);
    PARALLEL for (int64_t block = 0; block < down * PARTS(columns, width); block++) {
        int64_t r = block % down * height, c = block / down * width;
        one_block(MIN(height, rows - r), MIN(width, columns - c), depth, from(a, r, 0),
                  from(b, 0, c), from(out, r, c), adds);
    }
}

void matmul(int64_t threads, int64_t rows, int64_t depth, int64_t columns, void *a, int64_t a_row,
            int64_t a_column, void *b, int64_t b_row, int64_t b_column, void *out, int64_t wide,
            int64_t adds) {
    matrix x = {a, a_row, a_column, wide & 1}, y = {b, b_row, b_column, wide >> 1 & 1};
    matrix result = {out, columns, 1, wide >> 2};
    if (rows <= FEW_ROWS && rows < columns && b_row == 1)
        /* The transposed product: as its first factor, a weight needs no packing. */
        product(threads, columns, rows, depth, transposed(y), transposed(x), transposed(result), adds);
    else
        product(threads, rows, columns, depth, x, y, result, adds);
}
