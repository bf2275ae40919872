/* A helper on any OpenCL 1.2 device. The library is loaded at run time, so that isobit runs without it. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/helper/device.h"
#include "base/array.h"

#ifdef __APPLE__
#define LIBRARY "/System/Library/Frameworks/OpenCL.framework/OpenCL"
#else
#define LIBRARY "libOpenCL.so.1"
#endif

enum { MOST_PLATFORMS = 16, MOST_DEVICES = 64, ITEM_SIDE = 8 };

/* A work item makes 8 x 8 results. Integers are exact everywhere, and OpenCL's fma rounds correctly. */
static const char SOURCE[] =
    "#pragma OPENCL FP_CONTRACT OFF\n"
    "#define EACH(i, n) _Pragma(\"unroll\") for (int i = 0; i < n; i++)\n"
    "#define VALUE(word, k) ((word) << (32 - BITS - BITS * k) >> (32 - BITS))\n"
    "kernel void multiply(global const int *x, global const int *w, global float *out, int blocks)\n"
    "{\n"
    "    const size_t rows = get_global_size(1) * 8, cols = get_global_size(0) * 8, words = 4 * BITS;\n"
    "    const size_t row = get_global_id(1) * 8, col = get_global_id(0) * 8;\n"
    "    global const float *scales = (global const float *)(x + blocks * rows * words) + row;\n"
    "    x += row / 32 * 32 * words + row % 32;\n"
    "    w += col / 32 * 32 * words + col % 32;\n"
    "    float8 c[8];\n"
    "    EACH(i, 8) c[i] = 0;\n"
    "    for (int block = 0; block < blocks; block++, x += rows * words, w += cols * words, scales += rows) "
    "{\n"
    "        int8 part[8];\n"
    "        EACH(i, 8) part[i] = 0;\n"
    "        for (int n = 0; n < words; n++) {\n"
    "            const int8 across = vload8(0, w + 32 * n);\n"
    "            EACH(k, 32 / BITS) EACH(i, 8)\n"
    "                part[i] = mad24((int8)VALUE(x[32 * n + i], k), VALUE(across, k), part[i]);\n"
    "        }\n"
    "        EACH(i, 8) c[i] = fma(convert_float8(part[i]), (float8)scales[i], c[i]);\n"
    "    }\n"
    "    EACH(i, 8) vstore8(c[i], 0, out + (row + i) * cols + col);\n"
    "}\n";

/* clang-format off */
#define FUNCTIONS(EACH) \
    EACH(clGetPlatformIDs) EACH(clGetDeviceIDs) EACH(clGetDeviceInfo) EACH(clCreateContext) \
    EACH(clCreateCommandQueue) EACH(clCreateProgramWithSource) EACH(clBuildProgram) EACH(clCreateKernel) \
    EACH(clCreateBuffer) EACH(clSetKernelArg) EACH(clEnqueueWriteBuffer) EACH(clEnqueueNDRangeKernel) \
    EACH(clEnqueueReadBuffer) EACH(clReleaseMemObject) EACH(clReleaseKernel) EACH(clReleaseProgram) \
    EACH(clReleaseCommandQueue) EACH(clReleaseContext)
/* clang-format on */
#define DECLARE(name) __typeof__(name) *(name);
#define LOAD(name) found &= (self->name = (__typeof__(name) *)dlsym(library, #name)) != NULL;

typedef struct {
    iso_helper_device device;
    FUNCTIONS(DECLARE)
    cl_context context;
    cl_command_queue queue;
    cl_kernel kernels[2]; /* for int16, and for int8 */
    cl_mem in, out;
} opencl;

static void drop(iso_helper_device *device, void *weight)
{
    if (weight)
        ((opencl *)device)->clReleaseMemObject(weight);
}

static void free_buffers(opencl *self)
{
    drop(&self->device, self->in);
    drop(&self->device, self->out);
    free(self->device.in);
    free(self->device.out);
}

static bool reserve(iso_helper_device *device, size_t in_bytes, size_t out_bytes)
{
    opencl *self = (opencl *)device;
    free_buffers(self);
    device->in = malloc(in_bytes);
    device->out = malloc(out_bytes);
    self->in = self->clCreateBuffer(self->context, CL_MEM_READ_ONLY, in_bytes, NULL, NULL);
    self->out = self->clCreateBuffer(self->context, CL_MEM_WRITE_ONLY, out_bytes, NULL, NULL);
    return device->in && device->out && self->in && self->out;
}

static bool store(iso_helper_device *device, size_t bytes, void **weight)
{
    const opencl *self = (opencl *)device;
    *weight =
        self->clCreateBuffer(self->context, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, bytes, device->in, NULL);
    return *weight;
}

static bool multiply(iso_helper_device *device, void *weight, iso_helper_shape s)
{
    const opencl *self = (opencl *)device;
    cl_kernel kernel = self->kernels[s.words == 32];
    const size_t items[] = {s.cols / ITEM_SIDE, s.rows / ITEM_SIDE}, group[] = {8, 8};
    return !self->clSetKernelArg(kernel, 0, sizeof(cl_mem), &self->in) &&
           !self->clSetKernelArg(kernel, 1, sizeof(cl_mem), &weight) &&
           !self->clSetKernelArg(kernel, 2, sizeof(cl_mem), &self->out) &&
           !self->clSetKernelArg(kernel, 3, sizeof s.blocks, &s.blocks) &&
           !self->clEnqueueWriteBuffer(self->queue, self->in, CL_TRUE, 0, iso_helper_in_bytes(s), device->in,
                                       0, NULL, NULL) &&
           !self->clEnqueueNDRangeKernel(self->queue, kernel, 2, NULL, items, group, 0, NULL, NULL) &&
           !self->clEnqueueReadBuffer(self->queue, self->out, CL_TRUE, 0, iso_helper_out_bytes(s),
                                      device->out, 0, NULL, NULL);
}

static void close_device(iso_helper_device *device)
{
    opencl *self = (opencl *)device;
    free_buffers(self);
    for (int i = 0; i < 2; i++)
        if (self->kernels[i])
            self->clReleaseKernel(self->kernels[i]);
    if (self->queue)
        self->clReleaseCommandQueue(self->queue);
    if (self->context)
        self->clReleaseContext(self->context);
    free(self);
}

/* The library stays loaded, since drivers leave threads behind. */
static bool load_functions(opencl *self)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return false;
    bool found = true;
    FUNCTIONS(LOAD)
    return found;
}

/* Devices are numbered through all platforms. */
static cl_device_id find_device(const opencl *self, int *index)
{
    cl_platform_id platforms[MOST_PLATFORMS];
    cl_device_id devices[MOST_DEVICES];
    cl_uint platform_count = 0, count = 0;
    self->clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count);
    for (cl_uint i = 0, more; i < ISO_MIN(platform_count, MOST_PLATFORMS) && count < MOST_DEVICES; i++)
        if (!self->clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, MOST_DEVICES - count, devices + count,
                                  &more))
            count = ISO_MIN(count + more, MOST_DEVICES);
    for (int i = 0; i < (int)count; i++) {
        cl_device_type type = CL_DEVICE_TYPE_CPU;
        self->clGetDeviceInfo(devices[i], CL_DEVICE_TYPE, sizeof type, &type, NULL);
        if (*index == ISO_ANY_HELPER ? !(type & CL_DEVICE_TYPE_CPU) : *index == i)
            return devices[*index = i];
    }
    return NULL;
}

static cl_kernel compile(const opencl *self, cl_device_id id, const char *options)
{
    const char *source = SOURCE;
    cl_program program = self->clCreateProgramWithSource(self->context, 1, &source, NULL, NULL);
    if (!program)
        return NULL;
    cl_kernel kernel = self->clBuildProgram(program, 1, &id, options, NULL, NULL)
                           ? NULL
                           : self->clCreateKernel(program, "multiply", NULL);
    self->clReleaseProgram(program);
    return kernel;
}

/* Gives what went wrong, or NULL. */
static const char *prepare(opencl *self, int index)
{
    if (!load_functions(self))
        return "cannot load " LIBRARY "; install an OpenCL driver";
    cl_device_id id = find_device(self, &index);
    if (!id)
        return "there is no such OpenCL device; `clinfo -l` lists them, and they are numbered from 0";
    char name[256] = "";
    cl_ulong memory = 0;
    self->clGetDeviceInfo(id, CL_DEVICE_NAME, sizeof name - 1, name, NULL);
    self->clGetDeviceInfo(id, CL_DEVICE_GLOBAL_MEM_SIZE, sizeof memory, &memory, NULL);
    snprintf(self->device.name, sizeof self->device.name, "opencl:%d, %.72s", index, name);
    self->device.memory = memory / 2; /* OpenCL does not say how much is free */
    if (!(self->context = self->clCreateContext(NULL, 1, &id, NULL, NULL, NULL)) ||
        !(self->queue = self->clCreateCommandQueue(self->context, id, 0, NULL)))
        return "cannot open the OpenCL device";
    self->kernels[0] = compile(self, id, "-w -DBITS=16");
    self->kernels[1] = compile(self, id, "-w -DBITS=8");
    return self->kernels[0] && self->kernels[1] ? NULL : "the OpenCL driver cannot compile the product";
}

iso_helper_device *iso_opencl_helper(int index, char *reason, size_t reason_size)
{
    opencl *self = calloc(1, sizeof *self);
    const char *failure = self ? prepare(self, index) : "out of memory";
    if (failure) {
        snprintf(reason, reason_size, "%s", failure);
        if (self)
            close_device(&self->device);
        return NULL;
    }
    iso_helper_device *device = &self->device;
    device->transposed = true;
    device->reserve = reserve, device->store = store, device->drop = drop;
    device->multiply = multiply, device->close = close_device;
    return device;
}
