#include "numerics.h"

#include <math.h>
#include <string.h>

enum { E4M3_MAX = 0x7e, E4M3_NAN = 0x7f };

uint8_t e4m3fn_from_bits(uint32_t bits, bool saturate) {
#ifdef BUG_LOW_BITS_IGNORED
    bits &= 0xffff0000u;
#endif
    uint32_t sign = bits >> 24 & 0x80, magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return sign | E4M3_NAN;

    int exponent = (int)(magnitude >> 23) - 127;
    if (exponent < -10) return sign; /* under half of the least subnormal */
#ifdef BUG_SUBNORMALS_FLUSHED
    if (exponent < -6) return sign;
#endif
    /* Three fraction bits stay; below 2^-6, one fewer for each binade. */
    int missing = exponent < -6 ? -6 - exponent : 0, dropped = 20 + missing;
    uint32_t significand = (magnitude & 0x7fffff) | 0x800000;
    uint32_t kept = significand >> dropped, rest = significand & ((1u << dropped) - 1), half = 1u << (dropped - 1);
#ifdef BUG_TIES_AWAY
    kept += rest >= half;
#else
    kept += rest > half || (rest == half && (kept & 1));
#endif
    /* The leading one of `kept`, and any carry out of it, add into the exponent field. */
    uint32_t code = ((uint32_t)(exponent + missing + 6) << 3) + kept;
    if (code > E4M3_MAX) code = saturate ? E4M3_MAX : E4M3_NAN;
    return sign | code;
}

static float e4m3fn_value(uint8_t code) {
    int field = code >> 3, fraction = code & 7;
    return field ? ldexpf(8 + fraction, field - 10) : ldexpf(fraction, -9);
}

/* The codes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie passes a midpoint only on its way to an even code. */
static uint8_t e2m1_magnitude(float m) {
    return (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) + (m > 5.0f);
}

/* The order of the operations is torchao's. Any other is lawful, but gives other bits beside a midpoint. */
uint8_t nvfp4_quantize(const float x[NVFP4_BLOCK], float global_scale, uint8_t codes[NVFP4_BLOCK]) {
    float amax = 0;
    for (int i = 0; i < NVFP4_BLOCK; i++) {
        if (!isfinite(x[i])) {
            memset(codes, 0, NVFP4_BLOCK);
            return E4M3_NAN;
        }
        amax = fmaxf(amax, fabsf(x[i]));
    }

    float ideal = fmaxf(amax / 6.0f / global_scale, 0x1p-6f);
    uint32_t ideal_bits;
    memcpy(&ideal_bits, &ideal, sizeof ideal);
    uint8_t scale = e4m3fn_from_bits(ideal_bits, true);

    float divisor = e4m3fn_value(scale);
#ifdef BUG_UNROUNDED_SCALE
    divisor = fminf(ideal, 448.0f);
#endif
#ifdef BUG_GLOBAL_SCALE_SKIPS_ELEMENTS
    global_scale = 1;
#endif
    float multiplier = 1.0f / global_scale / divisor;
    for (int i = 0; i < NVFP4_BLOCK; i++) {
        /* The reciprocal of a tiny global scale overflows. */
        float scaled = isinf(multiplier) ? x[i] / global_scale / divisor : x[i] * multiplier;
        codes[i] = (signbit(x[i]) ? 8 : 0) | e2m1_magnitude(fabsf(scaled));
    }
    return scale;
}
