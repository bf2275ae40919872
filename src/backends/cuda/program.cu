/* Chooses each call's kernel, and records the launches with only the edges that their memory requires. */
#include "backends/cuda/program.cuh"

#include <algorithm>

#include "backends/cuda/cache_layout.cuh"

iso_program::~iso_program()
{
    if (graph)
        cudaGraphExecDestroy(graph);
    for (void *memory : kept)
        cudaFree(memory);
}

namespace iso
{
namespace
{

template <typename Entry> std::vector<Entry> &registered()
{
    static std::vector<Entry> entries;
    return entries;
}

struct access {
    const char *begin, *end;
    bool writes;
};

/* The launches of one call, or of several merged ones. */
struct unit {
    std::vector<access> accesses;
    std::vector<bool> follows; /* each earlier unit, directly or not */
    std::vector<cudaGraphNode_t> last_nodes;

    void touch(const void *data, size_t bytes, bool writes)
    {
        if (bytes)
            accesses.push_back({(const char *)data, (const char *)data + bytes, writes});
    }

    void add(const device &gpu, const iso_call &call)
    {
        for (const iso_view &view : call.in)
            touch(view.data, view_bytes(&view), false);
        touch(call.scratch, scratch_bytes(gpu, call), true);
        if (call.kind == ISO_OP_SQUARES) { /* each writes a part of one list */
            const size_t chunks = ISO_CEIL_DIV((size_t)call.in[0].rows * call.in[0].cols, ISO_SQUARES_CHUNK);
            return touch((float *)call.out[0].data + call.attrs.offset, chunks * sizeof(float), true);
        }
        for (const iso_view &view : call.out)
            touch(view.data, view_bytes(&view), true);
    }

    bool conflicts(const unit &other) const
    {
        for (const access &a : accesses)
            for (const access &b : other.accesses)
                if ((a.writes || b.writes) && a.begin < b.end && b.begin < a.end)
                    return true;
        return false;
    }

    /* The nodes to wait for, leaving out those that others already wait for. */
    std::vector<cudaGraphNode_t> follow(const std::vector<unit> &earlier, bool all)
    {
        std::vector<cudaGraphNode_t> nodes;
        follows.assign(earlier.size(), false);
        for (size_t n = earlier.size(); n-- > 0;) {
            if (follows[n] || !(all || earlier[n].accesses.empty() || conflicts(earlier[n])))
                continue;
            for (cudaGraphNode_t node : earlier[n].last_nodes)
                if (std::find(nodes.begin(), nodes.end(), node) == nodes.end())
                    nodes.push_back(node);
            follows[n] = true;
            for (size_t before = 0; before < n; before++)
                if (earlier[n].follows[before])
                    follows[before] = true;
        }
        return nodes;
    }
};

void wait_for(launcher &on, std::vector<cudaGraphNode_t> nodes)
{
    on.check(cudaStreamUpdateCaptureDependencies(on.stream, nodes.data(),
#if CUDART_VERSION >= 13000
                                                 nullptr,
#endif
                                                 nodes.size(), cudaStreamSetCaptureDependencies));
}

std::vector<cudaGraphNode_t> last_nodes(launcher &on)
{
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t *nodes = nullptr;
    size_t count = 0;
    on.check(cudaStreamGetCaptureInfo(on.stream, &status, nullptr, nullptr, &nodes,
#if CUDART_VERSION >= 13000
                                      nullptr,
#endif
                                      &count));
    return {nodes, nodes + count};
}

int merge(launcher &on, const iso_call *calls, int count)
{
    for (merger entry : registered<merger>())
        if (const int taken = entry(on, calls, count))
            return taken;
    return 0;
}

/* What a merger takes is known only once it has launched, so a merged unit runs after everything before it,
 * and its empty list of accesses puts everything later after it. */
const iso_call *record(launcher &on, const iso_call *calls, int count)
{
    std::vector<unit> units;
    for (int at = 0, taken; at < count && !on.error; at += taken) {
        unit next;
        wait_for(on, next.follow(units, true));
        taken = merge(on, calls + at, count - at);
        if (!taken) {
            const kernel *entry = find_kernel(on.gpu, calls[at]);
            if (!entry)
                return calls + at;
            next.add(on.gpu, calls[at]);
            wait_for(on, next.follow(units, false));
            entry->launch(on, calls[at]);
            taken = 1;
        }
        next.last_nodes = last_nodes(on);
        units.push_back(std::move(next));
    }
    wait_for(on, unit().follow(units, true));
    return nullptr;
}

} // namespace

registration::registration(const kernel &entry)
{
    registered<kernel>().push_back(entry);
}

registration::registration(merger entry)
{
    registered<merger>().push_back(entry);
}

const kernel *find_kernel(const device &gpu, const iso_call &call)
{
    const kernel *best = nullptr;
    for (const kernel &entry : registered<kernel>())
        if ((!best || entry.rank > best->rank) && entry.accepts(gpu, call))
            best = &entry;
    return best;
}

size_t view_bytes(const iso_view *view)
{
    if (view->type == ISO_PACKED_CACHE || view->type == ISO_F32_CACHE)
        return cache_bytes(*view);
    return !view->type ? 0 : iso_is_packed(view->type) ? pack_bytes(*view) : iso_reference_bytes(view);
}

size_t scratch_bytes(const device &gpu, const iso_call &call)
{
    const kernel *entry = find_kernel(gpu, call);
    return entry && entry->scratch_bytes ? entry->scratch_bytes(gpu, call) : 0;
}

void *launcher::keep(size_t bytes, const void *initial)
{
    void *memory = nullptr;
    if (!error)
        check(cudaMalloc(&memory, bytes));
    if (error)
        return nullptr;
    kept.push_back(memory);
    check(initial ? cudaMemcpy(memory, initial, bytes, cudaMemcpyHostToDevice)
                  : cudaMemset(memory, 0, bytes));
    return memory;
}

/* The limit belongs to the function, which programs share, so it never falls. */
void launcher::allow_shared(const void *function, size_t bytes)
{
    cudaFuncAttributes attributes = {};
    check(cudaFuncGetAttributes(&attributes, function));
    if (bytes > (size_t)attributes.maxDynamicSharedSizeBytes)
        check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes));
}

cudaError_t build_program(const device &gpu, cudaStream_t stream, const iso_call *calls, int count,
                          iso_program &program, const iso_call *&refused)
{
    launcher on = {gpu, stream, program.kept};
    cudaGraph_t graph = nullptr;
    on.check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    refused = record(on, calls, count);
    on.check(cudaStreamEndCapture(stream, &graph));
    if (!on.error && !refused)
        on.check(cudaGraphInstantiateWithFlags(&program.graph, graph, 0));
    if (graph)
        cudaGraphDestroy(graph);
    on.check(cudaStreamSynchronize(cudaStreamLegacy)); /* which fills the kept memory */
    return on.error;
}

} // namespace iso
