/* A linear layer for few rows, in bfloat16 with float32 sums.
 *
 * The matrix is stored as panels of 32 outputs, each [depth][32] pairs, so it is read once and in order. It is fetched
 * ahead of the arithmetic, so that a product takes the longer of the two and not their sum.
 */

#include "native.h"

#define PANEL 32
#define HEIGHT 8               /* rows whose sums are held in registers */
#define STEP (PANEL * 4)       /* bytes of a panel for one pair of each row */
#define AHEAD 2048             /* bytes */
#define CACHED_PAIRS (1 << 17) /* of the rows, which every panel reads again */

typedef struct { /* one product of a sum */
    const pair *rows, *panels;
    int64_t depth; /* pairs in a row */
} Term;

/* From [outputs][depth] pairs. The last panel is filled up with zeros. */
void pack(pair *panels, const pair *matrix, int outputs, int depth, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < outputs; first += PANEL)
        for (int64_t step = 0; step < depth; step++)
            for (int lane = 0; lane < PANEL; lane++) {
                int64_t output = first + lane;
                panels[first * depth + step * PANEL + lane] = output < outputs ? matrix[output * depth + step] : 0;
            }
}

/* To the nearest bfloat16. */
INLINE __m512 rounded(__m512 numbers) {
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(numbers)), 16);
}

/* Some rows by one panel. This is that `turn` of the `turns` in which rows meet the panel. */
INLINE void multiply(bfloat *out, int64_t outputs, const Term terms[2], const float *bias, int64_t top, int height,
                     int64_t first, int turn, int turns) {
    __mmask32 inside = (1ull << least(PANEL, outputs - first)) - 1;
    __m512 sums[HEIGHT][2];
#pragma GCC unroll 8
    for (int i = 0; i < height; i++) {
        sums[i][0] = bias ? _mm512_maskz_loadu_ps(inside, bias + first) : _mm512_setzero_ps();
        sums[i][1] = bias ? _mm512_maskz_loadu_ps(inside >> 16, bias + first + 16) : _mm512_setzero_ps();
    }
    for (const Term *term = terms; term < terms + 2 && term->depth; term++) {
        if (term > terms) { /* as the learner does. A small adapter would otherwise count for more here than there */
#pragma GCC unroll 16
            for (int i = 0; i < 2 * height; i++) sums[i / 2][i % 2] = rounded(sums[i / 2][i % 2]);
        }
        int64_t depth = term->depth;
        const pair *rows = term->rows + top * depth;
        const pair *panel = term->panels + first * depth;
        int64_t pace = STEP / turns; /* each of several turns fetches its part of the next panel */
        uintptr_t ahead = (uintptr_t)panel + (turns == 1 ? AHEAD : depth * STEP * (turns + turn) / turns);
        for (int64_t step = 0; step < depth; step++, ahead += pace) {
            __builtin_prefetch((void *)ahead);
            __builtin_prefetch((void *)(ahead + pace / 2));
            __m512bh low = (__m512bh)_mm512_loadu_si512(panel + step * PANEL);
            __m512bh high = (__m512bh)_mm512_loadu_si512(panel + step * PANEL + 16);
#pragma GCC unroll 8
            for (int i = 0; i < height; i++) {
                __m512bh factor = (__m512bh)_mm512_set1_epi32(rows[i * depth + step]);
                sums[i][0] = _mm512_dpbf16_ps(sums[i][0], factor, low);
                sums[i][1] = _mm512_dpbf16_ps(sums[i][1], factor, high);
            }
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < height; i++)
        _mm512_mask_storeu_epi16(out + (top + i) * outputs + first, inside, narrowed(sums[i][0], sums[i][1]));
}

/* out[count][outputs] = (rows @ matrix + bias) + more_rows @ more_matrix. `more_depth` may be 0, and `bias` null. */
void linear(bfloat *out, int count, int outputs, const pair *rows, const pair *panels, int depth, const pair *more_rows,
            const pair *more_panels, int more_depth, const float *bias, int threads) {
    const Term terms[2] = {{rows, panels, depth}, {more_rows, more_panels, more_depth}};
    int64_t most = HEIGHT * least(32, CACHED_PAIRS / HEIGHT / depth + 1);
#pragma omp parallel num_threads(threads) if (outputs > PANEL)
    for (int64_t start = 0; start < count; start += most) {
        int size = least(most, count - start);
        int turns = (size + HEIGHT - 1) / HEIGHT;
#pragma omp for schedule(static) nowait
        for (int64_t first = 0; first < outputs; first += PANEL)
            for (int turn = 0; turn < turns; turn++) {
                int top = size * turn / turns;
                switch (size * (turn + 1) / turns - top) { /* so that each height has its sums in registers */
#define CASE(height) case height: multiply(out, outputs, terms, bias, start + top, height, first, turn, turns); break;
                    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8)
                }
            }
    }
}
