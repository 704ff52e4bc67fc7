/* Prints an input on which MUTANT and ORIGINAL, two versions of numerics.c, differ. Any NaN equals any other. */
#include <stdio.h>

#include ORIGINAL
#define E4M3_MAX mutant_max
#define E4M3_NAN mutant_nan
#define e4m3fn_from_bits mutant_from_bits
#define e4m3fn_value mutant_value
#define e2m1_magnitude mutant_magnitude
#define nvfp4_quantize mutant_quantize
#include MUTANT
#undef e4m3fn_from_bits
#undef e4m3fn_value
#undef nvfp4_quantize

enum { BLOCKS = 1 << 21 };

static inline uint32_t unlike(uint32_t one, uint32_t other) { return (one != other) & ((one & other & 0x7f) != 0x7f); }

static inline uint32_t casts_unlike(uint32_t bits) {
    return unlike(e4m3fn_from_bits(bits, true), mutant_from_bits(bits, true)) |
           unlike(e4m3fn_from_bits(bits, false), mutant_from_bits(bits, false));
}

__attribute__((flatten)) static void every_cast(void) {
    for (uint64_t start = 0; start >> 32 == 0; start += 1 << 16) {
        uint32_t any = 0;
        for (uint32_t low = 0; low < 1 << 16; low++) any |= casts_unlike(start + low);
        for (uint32_t low = 0; any && low < 1 << 16; low++) {
            if (casts_unlike(start + low)) return (void)printf("%08x", (uint32_t)(start + low));
        }
    }
}

static uint32_t drawn(void) {
    static uint64_t state = 1;
    return (state = state * 6364136223846793005u + 1442695040888963407u) >> 32;
}

/* From 1 to 2. Half have few bits, so that ties are exact. */
static float drawn_significand(void) { return 1 + (drawn() & (drawn() & 1 ? 0x7fffff : 0x600000)) * 0x1p-23f; }

static float nudged(float x) { return x + x * ((int)(drawn() % 7) - 3) * 0x1p-24f; }

/* Under global scales from 2^-40 to 2^40 and every normal block scale. Half of the elements lie beside a midpoint. */
static void random_blocks(void) {
    static const float midpoints[] = {0, 0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5};
    for (int block = 0; block < BLOCKS; block++) {
        float x[NVFP4_BLOCK], global_scale = ldexpf(drawn_significand(), (int)(drawn() % 80) - 40);
        float unit = global_scale * e4m3fn_value(8 + drawn() % 119);
        for (int i = 0; i < NVFP4_BLOCK; i++) {
            float steps = drawn() & 1 ? midpoints[drawn() % 8] : 6 * (drawn_significand() - 1);
            x[i] = nudged(steps * unit) * (drawn() & 1 ? -1 : 1);
        }
        x[drawn() % NVFP4_BLOCK] = nudged(6 * unit * (1 + drawn() % 8 / 64.0f));
        if (block % 64 == 0) x[drawn() % NVFP4_BLOCK] = drawn() & 1 ? NAN : INFINITY;
        uint8_t codes[2][2 * NVFP4_BLOCK] = {0};
        uint8_t scale = nvfp4_quantize(x, global_scale, codes[0]), other = mutant_quantize(x, global_scale, codes[1]);
        /* Under a NaN scale, the codes mean nothing. */
        if (unlike(scale, other) || (scale != 0x7f && memcmp(codes[0], codes[1], NVFP4_BLOCK))) {
            for (int i = 0; i < NVFP4_BLOCK; i++) printf("%a ", x[i]);
            return (void)printf("under %a", global_scale);
        }
    }
}

int main(void) { TRIAL(); }
