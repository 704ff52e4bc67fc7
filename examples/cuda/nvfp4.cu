// NVFP4 in torchao's order of operations. A thread takes 8 values, so two neighbours share each block of 16.
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

// Unlike fmaxf, this keeps a NaN.
__device__ float larger(float a, float b) { return a != a || a > b ? a : b; }

template <typename Input>
__global__ void quantize(const Input *x, const float *global_scale, unsigned *codes, unsigned char *scales, int count) {
    __shared__ float g;
    if (threadIdx.x == 0) g = *global_scale;
    __syncthreads();

    // Threads past the end stay, because the shuffle names the whole warp.
    const long long thread = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    const bool inside = thread < count;
    float values[8], amax = 0;
    for (int i = 0; i < 8; i++) {
        values[i] = inside ? float(x[8 * thread + i]) : 0;
        amax = larger(amax, fabsf(values[i]));
    }
    amax = larger(amax, __shfl_xor_sync(0xffffffff, amax, 1));
    if (!inside) return;

    const __nv_fp8_e4m3 scale(larger(amax / 6 / g, 0x1p-6f));
    if (thread % 2 == 0) scales[thread / 2] = scale.__x;

    // An extreme global scale is first moved to mid-range, or its reciprocal would overflow.
    const float lift = g < 0x1p-100f ? 0x1p64f : 1;
    const float multiplier = 1 / (g * lift) / float(scale);
    unsigned word = 0;
    for (int i = 0; i < 8; i += 2) {
        const float2 pair = {values[i] * lift * multiplier, values[i + 1] * lift * multiplier};
        word |= unsigned(__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)) << 4 * i;
    }
    codes[thread] = word;
}
