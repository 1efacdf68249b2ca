/* A linear layer for few rows, with float32 sums. Rows are bfloat16 if it is compiled for that, and else float32.
 *
 * The matrix is stored as panels of two vectors' outputs, each [depth][PANEL] words, so it is read once and in order.
 * It is fetched ahead of the arithmetic, so that a product takes the longer of the two and not their sum. A word is a
 * pair of bfloat16 or, for rows in float32 alone, one float32.
 */

#include "native.h"

#ifdef __AVX512F__
#define LANES 16
#define HEIGHT 8 /* rows whose sums are held in registers */
#define VECTOR(operation) _mm512_##operation
#else
#define LANES 8
#define HEIGHT 5
#define VECTOR(operation) _mm256_##operation
#endif

#define PANEL (2 * LANES)
#define STEP (PANEL * 4)       /* bytes of a panel for one word of each output */
#define LINE 64                /* bytes that are fetched at once */
#define AHEAD 2048             /* bytes */
#define CACHED_WORDS (1 << 17) /* of the rows, which every panel reads again */
#define RUN 256                /* words of a row that are summed apart, since one long sum rounds worse */

#define EACH_SUM _Pragma("GCC unroll 16") for (int i = 0; i < 2 * height; i++)

typedef uint32_t __attribute__((may_alias)) word;
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float floats __attribute__((vector_size(4 * LANES)));

typedef struct { /* one product of a sum */
    const word *rows, *panels;
    int64_t depth; /* words for an output */
    int64_t pace;  /* words of a row that meet each of them */
} Term;

#ifdef __AVX512BF16__

typedef bfloat number;

INLINE void add_step(floats sums[][2], int height, const word *rows, int64_t stride, int pace, words low, words high) {
#pragma GCC unroll 8
    for (int i = 0; i < height; i++) {
        __m512bh factor = (__m512bh)_mm512_set1_epi32(rows[i * stride]);
        sums[i][0] = _mm512_dpbf16_ps(sums[i][0], factor, (__m512bh)low);
        sums[i][1] = _mm512_dpbf16_ps(sums[i][1], factor, (__m512bh)high);
    }
}

INLINE floats rounded(floats sums) {
    return (floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32((__m256i)_mm512_cvtneps_pbh(sums)), 16);
}

INLINE void store(number *out, floats low, floats high, int count) {
    _mm512_mask_storeu_epi16(out, (1ull << count) - 1, narrowed(low, high));
}

#else

typedef float number;

INLINE void add_input(floats sums[2], float input, words low, words high) {
    sums[0] = VECTOR(fmadd_ps)(VECTOR(set1_ps)(input), (floats)low, sums[0]);
    sums[1] = VECTOR(fmadd_ps)(VECTOR(set1_ps)(input), (floats)high, sums[1]);
}

/* A bfloat16 is the upper half of the float32 that equals it. */
INLINE void add_step(floats sums[][2], int height, const word *rows, int64_t stride, int pace, words low, words high) {
#pragma GCC unroll 8
    for (int i = 0; i < height; i++) {
        const float *inputs = (const float *)rows + i * stride;
        if (pace == 1) {
            add_input(sums[i], inputs[0], low, high);
        } else {
            add_input(sums[i], inputs[0], low << 16, high << 16);
            add_input(sums[i], inputs[1], low & 0xffff0000, high & 0xffff0000);
        }
    }
}

INLINE floats rounded(floats sums) { return sums; }

INLINE void store(number *out, floats low, floats high, int count) {
#ifdef __AVX512F__
    __mmask32 inside = (1ull << count) - 1;
    _mm512_mask_storeu_ps(out, inside, low);
    _mm512_mask_storeu_ps(out + LANES, inside >> LANES, high);
#else
    words lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    _mm256_maskstore_ps(out, (__m256i)(lanes < count), low);
    _mm256_maskstore_ps(out + LANES, (__m256i)(lanes + LANES < count), high);
#endif
}

#endif

int panel_width(void) { return PANEL; }

/* From [outputs][depth] words. The last panel is filled up with zeros. */
void pack(word *panels, const word *matrix, int outputs, int depth, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t first = 0; first < outputs; first += PANEL)
        for (int64_t step = 0; step < depth; step++)
            for (int lane = 0; lane < PANEL; lane++) {
                int64_t output = first + lane;
                panels[first * depth + step * PANEL + lane] = output < outputs ? matrix[output * depth + step] : 0;
            }
}

INLINE void add_term(floats totals[][2], int height, const Term *term, int pace, int64_t top, int64_t first, int turn,
                     int turns) {
    int64_t depth = term->depth;
    int64_t stride = depth * pace;
    const word *rows = term->rows + top * stride;
    const words *panel = (const words *)(term->panels + first * depth);
    int64_t fetched = STEP / turns; /* each of several turns fetches its part of the next panel */
    uintptr_t ahead = (uintptr_t)panel + (turns == 1 ? AHEAD : depth * STEP * (turns + turn) / turns);
    for (int64_t step = 0; step < depth;) {
        floats sums[HEIGHT][2];
        EACH_SUM sums[i / 2][i % 2] = VECTOR(setzero_ps)();
        for (int64_t end = least(depth, step + RUN / pace); step < end; step++, rows += pace, ahead += fetched) {
            __builtin_prefetch((void *)ahead);
            if (STEP > LINE) __builtin_prefetch((void *)(ahead + fetched / 2));
            add_step(sums, height, rows, stride, pace, panel[2 * step], panel[2 * step + 1]);
        }
        EACH_SUM totals[i / 2][i % 2] += sums[i / 2][i % 2];
    }
}

/* Some rows by one panel. This is that `turn` of the `turns` in which rows meet the panel. */
INLINE void multiply(number *out, int64_t outputs, const Term terms[2], const float *bias, int64_t top, int height,
                     int64_t first, int turn, int turns) {
    floats totals[HEIGHT][2];
    EACH_SUM totals[i / 2][i % 2] = bias ? VECTOR(loadu_ps)(bias + first + i % 2 * LANES) : VECTOR(setzero_ps)();
    for (const Term *term = terms; term < terms + 2 && term->depth; term++) {
        if (term > terms) { /* as the learner does. A small adapter would otherwise count for more here than there */
            EACH_SUM totals[i / 2][i % 2] = rounded(totals[i / 2][i % 2]);
        }
        if (sizeof(number) == 2 || term->pace == 1) add_term(totals, height, term, 1, top, first, turn, turns);
        else add_term(totals, height, term, 2, top, first, turn, turns); /* each pace has a loop of its own */
    }
#pragma GCC unroll 8
    for (int i = 0; i < height; i++)
        store(out + (top + i) * outputs + first, totals[i][0], totals[i][1], least(PANEL, outputs - first));
}

/* out[count][outputs] = (rows @ matrix + bias) + more_rows @ more_matrix.
 *
 * `more_depth` may be 0. `bias` is null, or fills the last panel.
 */
void linear(number *out, int count, int outputs, const word *rows, const word *panels, int depth, int pace,
            const word *more_rows, const word *more_panels, int more_depth, int more_pace, const float *bias,
            int threads) {
    const Term terms[2] = {{rows, panels, depth, pace}, {more_rows, more_panels, more_depth, more_pace}};
    int64_t most = HEIGHT * least(32, CACHED_WORDS / HEIGHT / (depth * pace) + 1);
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
                    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5)
#if HEIGHT > 5
                    CASE(6) CASE(7) CASE(8)
#endif
                }
            }
    }
}
