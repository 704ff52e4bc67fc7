// NVIDIA's conversions over arrays. A C++ compiler gives loops for the host; NVRTC gives kernels.
// `format` counts as cuda.py's FORMATS do; `saturation` and `rounding` are the headers' own enumerations.
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>

#ifdef __CUDACC__
#define ENTRY extern "C" __global__ void
#define EACH(i) if (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < count)
#else
#define ENTRY extern "C" void
#define EACH(i) for (long long i = 0; i < count; i++)
#endif

enum Format { E4M3, E5M2, E2M3, E3M2, E2M1, E8M0 };

#define FP8 (format == E4M3 ? __NV_E4M3 : __NV_E5M2)
#define FP6 (format == E2M3 ? __NV_E2M3 : __NV_E3M2)

// There is no conversion from half to E8M0, and cuda.py declines it.
#define __nv_cvt_halfraw_to_e8m0(x, saturation, rounding) 0

#define ENCODE(name, type, source)                                                                        \
    ENTRY name(const type *x, unsigned char *out, long long count, int format, int saturate, int round) { \
        const auto saturation = (__nv_saturation_t)saturate;                                              \
        const auto rounding = (cudaRoundMode)round;                                                       \
        EACH(i) out[i] = format <= E5M2   ? __nv_cvt_##source##_to_fp8(x[i], saturation, FP8)             \
                         : format <= E3M2 ? __nv_cvt_##source##_to_fp6(x[i], FP6, rounding)               \
                         : format == E2M1 ? __nv_cvt_##source##_to_fp4(x[i], __NV_E2M1, rounding)         \
                                          : __nv_cvt_##source##_to_e8m0(x[i], saturation, rounding);      \
    }

ENCODE(encode_float64, double, double)
ENCODE(encode_float32, float, float)
ENCODE(encode_float16, __half_raw, halfraw)
ENCODE(encode_bfloat16, __nv_bfloat16_raw, bfloat16raw)

ENTRY decode(const unsigned char *x, float *out, long long count, int format) {
    EACH(i) out[i] = format <= E5M2   ? __half2float(__nv_cvt_fp8_to_halfraw(x[i], FP8))
                     : format <= E3M2 ? __half2float(__nv_cvt_fp6_to_halfraw(x[i], FP6))
                     : format == E2M1 ? __half2float(__nv_cvt_fp4_to_halfraw(x[i], __NV_E2M1))
                                      : __bfloat162float(__nv_cvt_e8m0_to_bf16raw(x[i]));
}
