/* A GPU as the CPU's helper. The bus, not this plain tensor-core kernel, bounds its speed. */
#include <cstdio>
#include <new>

#include "backends/cpu/helper/device.h"
#include "backends/cuda/mma.cuh"

namespace iso
{
namespace
{

enum { SIDE = 128, HALF_BLOCK = 64, STRIDE = HALF_BLOCK + 8, THREADS = 256 };

/* Widens half a block of 128 rows to fp16. */
template <typename Integer> __device__ void load_half_block(half (*to)[STRIDE], const Integer *from)
{
    struct alignas(8 * sizeof(Integer)) eight {
        Integer values[8];
    };
    for (int n = threadIdx.x; n < SIDE * HALF_BLOCK / 8; n += THREADS) {
        const int row = n / (HALF_BLOCK / 8), k = n % (HALF_BLOCK / 8) * 8;
        const eight narrow = *(const eight *)(from + row * 2 * HALF_BLOCK + k);
        alignas(16) half wide[8];
        for (int i = 0; i < 8; i++)
            wide[i] = __short2half_rn(narrow.values[i]);
        *(uint4 *)&to[row][k] = *(const uint4 *)wide;
    }
}

/* A block of threads makes 128 x 128 results, and each warp 64 x 32 of them. */
template <typename Integer>
__global__ void __launch_bounds__(THREADS)
    multiply_tiles(const Integer *x, const Integer *w, float *out, iso_helper_shape s)
{
    __shared__ alignas(16) half a[SIDE][STRIDE], b[SIDE][STRIDE];
    const int lane = threadIdx.x % 32, top = threadIdx.x / 128 * 64, left = threadIdx.x / 32 % 4 * 32;
    const size_t first_row = blockIdx.x * SIDE, first_col = blockIdx.y * SIDE,
                 row = first_row + top + lane / 4;
    const float *scales = (const float *)(x + (size_t)s.blocks * s.rows * SIDE) + row;
    float c[4][4][4] = {};
    for (size_t block = 0; block < s.blocks; block++) {
        float part[4][4][4] = {};
        for (int start = 0; start < SIDE; start += HALF_BLOCK) {
            __syncthreads();
            load_half_block(a, x + (block * s.rows + first_row) * SIDE + start);
            load_half_block(b, w + (block * s.cols + first_col) * SIDE + start);
            __syncthreads();
#pragma unroll
            for (int k = 0; k < HALF_BLOCK; k += 16) {
                uint32_t down[4], across[2][4];
                for (int j = 0; j < 2; j++)
                    load_matrices<false>(across[j], &b[left + 16 * j + lane % 16][k + lane / 16 * 8]);
                for (int i = 0; i < 4; i++) {
                    load_matrices<false>(down, &a[top + 16 * i + lane % 16][k + lane / 16 * 8]);
                    for (int j = 0; j < 4; j++)
                        multiply_16x8x16(part[i][j], down, across[j / 2][j % 2], across[j / 2][j % 2 + 2]);
                }
            }
        }
        for (int i = 0; i < 4; i++)
            for (int n = 0; n < 4; n++)
                for (int j = 0; j < 4; j++)
                    c[i][j][n] = fmaf(part[i][j][n], scales[block * s.rows + 16 * i + n / 2 * 8], c[i][j][n]);
    }
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++)
            for (int n = 0; n < 4; n += 2)
                *(float2 *)&out[(row + 16 * i + 4 * n) * s.cols + first_col + left + 8 * j + lane % 4 * 2] = {
                    c[i][j][n], c[i][j][n + 1]};
}

struct cuda_helper : iso_helper_device {
    cudaStream_t stream;
    cudaEvent_t finished;
    void *x;
    float *y;

    void free_buffers()
    {
        cudaFreeHost(in), cudaFreeHost(out), cudaFree(x), cudaFree(y);
        in = x = out = y = nullptr;
    }

    /* The event blocks instead of spinning, which leaves the core to the host's share. */
    bool finish()
    {
        cudaEventRecord(finished, stream);
        const cudaError_t late = cudaEventSynchronize(finished);
        return !cudaGetLastError() && !late;
    }
};

bool reserve(iso_helper_device *device, size_t in_bytes, size_t out_bytes)
{
    cuda_helper &self = *static_cast<cuda_helper *>(device);
    self.free_buffers();
    cudaMallocHost(&self.in, in_bytes), cudaMallocHost(&self.out, out_bytes);
    cudaMalloc(&self.x, in_bytes), cudaMalloc(&self.y, out_bytes);
    return self.finish();
}

bool store(iso_helper_device *device, size_t bytes, void **weight)
{
    cuda_helper &self = *static_cast<cuda_helper *>(device);
    *weight = nullptr;
    if (!cudaMalloc(weight, bytes))
        cudaMemcpyAsync(*weight, self.in, bytes, cudaMemcpyHostToDevice, self.stream);
    if (self.finish())
        return true;
    cudaFree(*weight);
    return false;
}

bool multiply(iso_helper_device *device, void *weight, iso_helper_shape s)
{
    cuda_helper &self = *static_cast<cuda_helper *>(device);
    const dim3 grid(s.rows / SIDE, s.cols / SIDE);
    cudaMemcpyAsync(self.x, self.in, iso_helper_in_bytes(s), cudaMemcpyHostToDevice, self.stream);
    if (s.words == SIDE / 2)
        multiply_tiles<<<grid, THREADS, 0, self.stream>>>((int16_t *)self.x, (int16_t *)weight, self.y, s);
    else
        multiply_tiles<<<grid, THREADS, 0, self.stream>>>((int8_t *)self.x, (int8_t *)weight, self.y, s);
    cudaMemcpyAsync(self.out, self.y, iso_helper_out_bytes(s), cudaMemcpyDeviceToHost, self.stream);
    return self.finish();
}

void close_device(iso_helper_device *device)
{
    cuda_helper *self = static_cast<cuda_helper *>(device);
    self->free_buffers();
    if (self->finished)
        cudaEventDestroy(self->finished);
    if (self->stream)
        cudaStreamDestroy(self->stream);
    delete self;
}

cudaError_t prepare(cuda_helper &self, int index)
{
    const size_t for_buffers = 512 << 20;
    size_t available, total;
    cudaDeviceProp properties;
    cudaError_t error;
    if ((error = cudaSetDevice(index)) || (error = cudaGetDeviceProperties(&properties, index)) ||
        (error = cudaStreamCreateWithFlags(&self.stream, cudaStreamNonBlocking)) ||
        (error = cudaEventCreateWithFlags(&self.finished, cudaEventBlockingSync | cudaEventDisableTiming)) ||
        (error = cudaMemGetInfo(&available, &total)))
        return error;
    snprintf(self.name, sizeof self.name, "cuda:%d, %.72s", index, properties.name);
    self.memory = available > for_buffers ? available - for_buffers : 0;
    self.reserve = reserve, self.store = store, self.multiply = multiply, self.close = close_device;
    self.drop = [](iso_helper_device *, void *weight) { cudaFree(weight); };
    return cudaSuccess;
}

} // namespace
} // namespace iso

iso_helper_device *iso_cuda_helper(int index, char *reason, size_t reason_size)
{
    index = index == ISO_ANY_HELPER ? 0 : index;
    auto *self = new (std::nothrow) iso::cuda_helper();
    const cudaError_t error = self ? iso::prepare(*self, index) : cudaErrorMemoryAllocation;
    if (!error)
        return self;
    snprintf(reason, reason_size, "cuda:%d cannot be a helper: %s", index, cudaGetErrorString(error));
    if (self)
        iso::close_device(self);
    return nullptr;
}
