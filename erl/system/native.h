/* What our kernels share. The processor multiplies pairs: two neighbours along the summed dimension, in one word. */

#include <immintrin.h>
#include <stdint.h>

#define ALIGNED _Alignas(64)
#define INLINE static inline __attribute__((always_inline))

typedef uint16_t bfloat;
typedef uint32_t __attribute__((may_alias)) pair;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

#ifdef __AVX512BF16__
/* 32 numbers, rounded to the nearest bfloat16. */
INLINE __m512i narrowed(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }
#endif
