/* An FP8 cast and an NVFP4 block quantizer. Define a BUG_ macro to plant that bug. */
#ifndef NUMERICS_H
#define NUMERICS_H

#include <stdbool.h>
#include <stdint.h>

enum { NVFP4_BLOCK = 16 };

/* Rounds to nearest even. Overflow gives 448 if `saturate`, and NaN otherwise. */
uint8_t e4m3fn_from_bits(uint32_t float32_bits, bool saturate);

/* Writes one E2M1 code an element and returns the E4M3 scale, so that x is about code * scale * global_scale. */
uint8_t nvfp4_quantize(const float x[NVFP4_BLOCK], float global_scale, uint8_t codes[NVFP4_BLOCK]);

#endif
