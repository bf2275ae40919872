/* The back end's interface: opening a device, its memory, and running programs. */
#include "backends/cuda/module.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <new>

#include "backends/cuda/cache_layout.cuh"
#include "backends/cuda/nccl.cuh"
#include "backends/cuda/program.cuh"

namespace iso
{
namespace
{

enum { OLDEST_CAPABILITY = 75, STAGING_BYTES = 4 << 20 };

const char *const path_names[] = {"fma", "mma", "wgmma"};

struct cuda_backend : iso_backend {
    int index;
    void (*set_error)(const char *, ...);
    device gpu;
    cudaStream_t stream;
    cudaEvent_t started, finished;
    /* Pinned memory. A small upload waits here, in stream order, so that the host need not. */
    char *staging;
    size_t staged;
    std::map<void *, void *> starts; /* of allocations, which cudaMalloc aligns to 256 bytes only */

    ~cuda_backend()
    {
        if (stream)
            cudaStreamDestroy(stream);
        for (cudaEvent_t event : {started, finished})
            if (event)
                cudaEventDestroy(event);
        if (staging)
            cudaFreeHost(staging);
    }

    iso_status report(cudaError_t error, const char *doing) const
    {
        if (!error)
            return ISO_OK;
        cudaGetLastError();
        set_error("cuda:%d: %s failed: %s", index, doing, cudaGetErrorString(error));
        return error == cudaErrorMemoryAllocation ? ISO_NO_MEMORY : ISO_DEVICE;
    }

    cudaError_t finish()
    {
        staged = 0;
        return cudaStreamSynchronize(stream);
    }
};

#define CUDA_TRY(call, doing)                                   \
    do {                                                        \
        if (const iso_status failed = self.report(call, doing)) \
            return failed;                                      \
    } while (0)

/* The current device belongs to the thread, which may have used another since. */
cuda_backend &enter(iso_backend *backend)
{
    cuda_backend &self = *static_cast<cuda_backend *>(backend);
    cudaSetDevice(self.index);
    return self;
}

const device &device_of(const iso_backend *backend)
{
    return static_cast<const cuda_backend *>(backend)->gpu;
}

/* Leaves room for what the driver takes at the first launch: code, graphs, and stacks for each processor. */
size_t free_bytes(iso_backend *backend)
{
    const size_t reserve = (256 + 3 * (size_t)enter(backend).gpu.processors) << 20;
    size_t available = 0, total = 0;
    cudaMemGetInfo(&available, &total);
    return available - ISO_MIN(available, reserve);
}

iso_status allocate(iso_backend *backend, size_t bytes, void **memory)
{
    cuda_backend &self = enter(backend);
    char *start;
    CUDA_TRY(cudaMalloc(&start, bytes), "allocating memory");
    /* Asking for more at once would cost most large tensors a page of 2 MiB. */
    if ((uintptr_t)start % ISO_ALIGNMENT) {
        cudaFree(start);
        CUDA_TRY(cudaMalloc(&start, bytes + ISO_ALIGNMENT), "allocating memory");
    }
    *memory = (void *)ISO_ROUND_UP((uintptr_t)start, ISO_ALIGNMENT);
    self.starts[*memory] = start;
    CUDA_TRY(cudaMemsetAsync(*memory, 0, bytes, self.stream), "clearing memory");
    return ISO_OK;
}

void release(iso_backend *backend, void *memory, size_t)
{
    cuda_backend &self = enter(backend);
    if (auto entry = self.starts.extract(memory))
        cudaFree(entry.mapped());
}

iso_status upload(iso_backend *backend, void *to, const void *from, size_t bytes)
{
    cuda_backend &self = enter(backend);
    const bool small = bytes <= STAGING_BYTES;
    if (small) {
        if (self.staged + bytes > STAGING_BYTES)
            CUDA_TRY(self.finish(), "copying to the GPU");
        from = memcpy(self.staging + self.staged, from, bytes);
        self.staged += bytes;
    }
    CUDA_TRY(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, self.stream), "copying to the GPU");
    return small ? ISO_OK : self.report(self.finish(), "copying to the GPU");
}

iso_status download(iso_backend *backend, void *to, const void *from, size_t bytes)
{
    cuda_backend &self = enter(backend);
    void *first = bytes <= STAGING_BYTES ? self.staging : to;
    CUDA_TRY(cudaMemcpyAsync(first, from, bytes, cudaMemcpyDeviceToHost, self.stream),
             "copying from the GPU");
    CUDA_TRY(self.finish(), "a kernel, or copying from the GPU,");
    if (first != to)
        memcpy(to, first, bytes);
    return ISO_OK;
}

iso_status export_view(iso_backend *backend, const iso_view *from, const iso_view *to)
{
    std::vector<char> bytes(view_bytes(from));
    if (const iso_status failed = download(backend, bytes.data(), from->data, bytes.size()))
        return failed;
    iso_view copy = *from;
    copy.data = bytes.data();
    const bool cache = copy.type == ISO_PACKED_CACHE;
    for (int row = 0; row < copy.rows; row++)
        for (int col = 0; col < copy.cols; col++) {
            if (copy.type == ISO_F32_CACHE) {
                iso_row(to, row)[col] = cache_stored(copy, row, col);
                continue;
            }
            const float scale = *(cache ? cache_scale(copy, row, col) : pack_scale(copy, row, col));
            const float stored =
                cache ? cache_stored(copy, row, col) : __half2float(pack_row(copy, row)[col]);
            *iso_scale_slot(to, row, col) = scale;
            /* Rows that are not live hold anything. */
            iso_int_row(to, row)[col] = isnan(scale) || !(fabsf(stored) <= INT16_MAX) ? 0 : (int16_t)stored;
        }
    return ISO_OK;
}

iso_status compile(iso_backend *backend, const iso_call *calls, int count, iso_program **program)
{
    cuda_backend &self = enter(backend);
    auto built = std::make_unique<iso_program>();
    const iso_call *refused = nullptr;
    CUDA_TRY(build_program(self.gpu, self.stream, calls, count, *built, refused), "building a CUDA graph");
    if (refused) {
        self.set_error("cuda:%d: no kernel runs op %d on an input of [%d, %d]; use --device cpu", self.index,
                       refused->kind, refused->in[0].rows, refused->in[0].cols);
        return ISO_UNSUPPORTED;
    }
    CUDA_TRY(cudaGraphUpload(built->graph, self.stream), "loading a CUDA graph");
    *program = built.release();
    return ISO_OK;
}

iso_status start(iso_backend *backend, iso_program *program)
{
    cuda_backend &self = enter(backend);
    return self.report(cudaGraphLaunch(program->graph, self.stream), "launching a CUDA graph");
}

iso_status run(iso_backend *backend, iso_program *program, double *seconds)
{
    cuda_backend &self = enter(backend);
    if (seconds)
        CUDA_TRY(cudaEventRecord(self.started, self.stream), "timing");
    if (const iso_status failed = start(backend, program))
        return failed;
    if (seconds)
        CUDA_TRY(cudaEventRecord(self.finished, self.stream), "timing");
    CUDA_TRY(self.finish(), "a kernel");
    if (seconds) {
        float milliseconds;
        CUDA_TRY(cudaEventElapsedTime(&milliseconds, self.started, self.finished), "timing");
        *seconds = milliseconds / 1e3;
    }
    return ISO_OK;
}

iso_status open_link(iso_backend *backend, iso_peers *peers, iso_link **link, const char **reason)
{
    const cuda_backend &self = enter(backend);
    return open_nccl(self.stream, self.set_error, peers, link, reason);
}

/* The best path that the device has, that ISOBIT_CUDA_PATH allows, and that multiplies exactly. */
iso_status choose_products(cuda_backend &self)
{
    int best = (int)(self.gpu.capability == 90 ? path::wgmma : path::mma);
    if (const char *name = getenv("ISOBIT_CUDA_PATH"); name && *name) {
        int allowed = ISO_COUNT(path_names) - 1;
        while (allowed >= 0 && strcmp(name, path_names[allowed]))
            allowed--;
        if (allowed < 0) {
            self.set_error("ISOBIT_CUDA_PATH is \"%s\", but must be fma, mma or wgmma", name);
            return ISO_INVALID;
        }
        best = ISO_MIN(best, allowed);
    }
    self.gpu.products = path(best);
    while (self.gpu.products != path::fma && !multiplies_exactly(self.gpu))
        self.gpu.products = path(--best);
    return self.report(cudaDeviceSynchronize(), "the exactness test");
}

iso_status open_device(cuda_backend &self)
{
    int count = 0;
    if (const cudaError_t error = cudaGetDeviceCount(&count)) {
        self.set_error("no NVIDIA GPU with a driver for CUDA %d was found (%s); use --device cpu",
                       CUDART_VERSION / 1000, cudaGetErrorString(error));
        return ISO_DEVICE;
    }
    if (self.index < 0)
        self.index = ISO_CUDA_IN_TURN(self.index) % ISO_MAX(count, 1);
    if (self.index >= count) {
        self.set_error("there is no cuda:%d: GPUs are numbered from 0 to %d", self.index, count - 1);
        return ISO_DEVICE;
    }
    cudaDeviceProp properties;
    CUDA_TRY(cudaGetDeviceProperties(&properties, self.index), "opening the GPU");
    self.gpu = {10 * properties.major + properties.minor, properties.multiProcessorCount,
                properties.sharedMemPerBlockOptin};
    if (self.gpu.capability < OLDEST_CAPABILITY) {
        self.set_error("cuda:%d (%s) is sm_%d, but sm_%d or later is needed; use --device cpu", self.index,
                       properties.name, self.gpu.capability, OLDEST_CAPABILITY);
        return ISO_DEVICE;
    }
    CUDA_TRY(cudaSetDevice(self.index), "opening the GPU");
    CUDA_TRY(cudaStreamCreateWithFlags(&self.stream, cudaStreamNonBlocking), "opening the GPU");
    CUDA_TRY(cudaEventCreate(&self.started), "opening the GPU");
    CUDA_TRY(cudaEventCreate(&self.finished), "opening the GPU");
    CUDA_TRY(cudaMallocHost(&self.staging, STAGING_BYTES), "pinning host memory");
    if (const iso_status failed = choose_products(self))
        return failed;
    snprintf(self.description, sizeof self.description, "cuda:%d, %.80s, %s", self.index, properties.name,
             path_names[(int)self.gpu.products]);
    return ISO_OK;
}

/* C++ containers throw when host memory runs out, and C callers cannot catch. */
template <auto FUNCTION, typename... Arguments>
iso_status caught(iso_backend *backend, Arguments... arguments)
try {
    return FUNCTION(backend, arguments...);
} catch (const std::bad_alloc &) {
    enter(backend).set_error("out of memory");
    return ISO_NO_MEMORY;
}

void fill_interface(iso_backend &backend)
{
    backend.tuning.pass_rows = backend.tuning.adapter_pass_rows = 32768;
    backend.tuning.prompt_rows = 8192;
    backend.tuning.head_rows = backend.tuning.frozen_head_rows = 2048;
    backend.tuning.remakes = ISO_REMAKES_WEIGHTS;
    backend.tuning.keeps_packs = true;
    backend.view_bytes = view_bytes;
    backend.scratch_bytes = [](const iso_backend *self, const iso_call *call) {
        return scratch_bytes(device_of(self), *call);
    };
    backend.fuses = [](const iso_backend *self, const iso_call *call) {
        return find_kernel(device_of(self), *call) != nullptr;
    };
    backend.free_bytes = free_bytes;
    backend.allocate = caught<allocate>;
    backend.release = release;
    backend.upload = upload;
    backend.download = download;
    backend.export_view = caught<export_view>;
    backend.compile = caught<compile>;
    backend.run = run;
    backend.start = start;
    backend.open_link = caught<open_link>;
    backend.destroy = [](iso_backend *self, iso_program *program) {
        enter(self);
        delete program;
    };
    backend.close = [](iso_backend *self) { delete &enter(self); };
}

} // namespace
} // namespace iso

iso_status iso_cuda_open(int index, int arithmetic_version, void (*set_error)(const char *, ...),
                         iso_backend **backend)
{
    if (arithmetic_version != ISO_ARITHMETIC_VERSION) {
        set_error("the CUDA module has arithmetic version %d, but the library has %d; build them together",
                  ISO_ARITHMETIC_VERSION, arithmetic_version);
        return ISO_DEVICE;
    }
    auto self = std::make_unique<iso::cuda_backend>();
    self->index = index;
    self->set_error = set_error;
    if (const iso_status failed = iso::open_device(*self))
        return failed;
    iso::fill_interface(*self);
    *backend = self.release();
    return ISO_OK;
}
