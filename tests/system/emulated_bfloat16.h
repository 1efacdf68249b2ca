/* The three instructions that our kernels take from AVX512_BF16, for a processor that has only the rest of AVX-512.
 *
 * They round as the real ones do, but keep the subnormal numbers that those flush to zero.
 */

#include <immintrin.h>

typedef unsigned words __attribute__((vector_size(64)));

static inline __m512 emulated_dot(__m512 sums, __m512bh a, __m512bh b) {
    sums = _mm512_fmadd_ps((__m512)((words)a & 0xffff0000), (__m512)((words)b & 0xffff0000), sums);
    return _mm512_fmadd_ps((__m512)((words)a << 16), (__m512)((words)b << 16), sums);
}

static inline __m256i emulated_narrow(__m512 numbers) {
    words bits = (words)numbers;
    words nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    words quiet_nan = bits | 0x400000;
    words is_nan = (words)(numbers != numbers);
    return _mm512_cvtepi32_epi16((__m512i)((is_nan & quiet_nan | ~is_nan & nearest_even) >> 16));
}

static inline __m512i emulated_narrow_two(__m512 high, __m512 low) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(emulated_narrow(low)), emulated_narrow(high), 1);
}

#define _mm512_dpbf16_ps emulated_dot
#define _mm512_cvtneps_pbh emulated_narrow
#define _mm512_cvtne2ps_pbh emulated_narrow_two
