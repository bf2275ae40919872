#include "backends/cuda/nccl.cuh"

#include <dlfcn.h>
#include <sched.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <set>
#include <string>
#include <vector>

namespace iso
{
namespace
{

/* The few calls of nccl.h that move bytes, as they have been since NCCL 2.7. Building needs no NCCL. */
struct nccl {
    enum { BYTES = 1 }; /* ncclUint8 */
    struct id {
        char bytes[128];
    };

    int (*make_id)(id *);
    int (*join)(void **communicator, int count, id, int rank);
    int (*destroy)(void *communicator);
    int (*abort)(void *communicator);
    int (*pending_error)(void *communicator, int *result);
    const char *(*describe)(int result);
    int (*start_group)();
    int (*end_group)();
    int (*send)(const void *, size_t count, int type, int peer, void *communicator, cudaStream_t);
    int (*receive)(void *, size_t count, int type, int peer, void *communicator, cudaStream_t);

    bool load()
    {
        const char *named = getenv("ISOBIT_NCCL");
        void *library = dlopen(named && *named ? named : "libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
        const auto find = [library](auto &function, const char *name) {
            return (function = (std::remove_reference_t<decltype(function)>)dlsym(library, name)) != nullptr;
        };
        return library && find(make_id, "ncclGetUniqueId") && find(join, "ncclCommInitRank") &&
               find(destroy, "ncclCommDestroy") && find(abort, "ncclCommAbort") &&
               find(pending_error, "ncclCommGetAsyncError") && find(describe, "ncclGetErrorString") &&
               find(start_group, "ncclGroupStart") && find(end_group, "ncclGroupEnd") &&
               find(send, "ncclSend") && find(receive, "ncclRecv");
    }
};

struct nccl_link : iso_link {
    nccl calls;
    void (*set_error)(const char *, ...);
    int index;
    void *communicator;
    cudaStream_t compute, stream;
    cudaEvent_t computed, arrived[ISO_EXCHANGES];

    ~nccl_link()
    {
        if (communicator)
            calls.abort(communicator);
        if (stream)
            cudaStreamDestroy(stream);
        if (computed)
            cudaEventDestroy(computed);
        for (cudaEvent_t event : arrived)
            if (event)
                cudaEventDestroy(event);
    }

    iso_status report(cudaError_t error) const
    {
        if (error)
            set_error("cuda:%d: the exchange with other ranks failed: %s", index, cudaGetErrorString(error));
        return error ? ISO_DEVICE : ISO_OK;
    }

    iso_status report(int result) const
    {
        if (result)
            set_error(
                "cuda:%d: NCCL failed: %s; NCCL_DEBUG=WARN says more, and ISOBIT_NCCL=off uses MPI instead",
                index, calls.describe(result));
        return result ? ISO_DEVICE : ISO_OK;
    }
};

#define LINK_TRY(call)                                   \
    do {                                                 \
        if (const iso_status failed = self.report(call)) \
            return failed;                               \
    } while (0)

nccl_link &enter(iso_link *link)
{
    nccl_link &self = *static_cast<nccl_link *>(link);
    cudaSetDevice(self.index);
    return self;
}

iso_status post(iso_link *link, int slot, const iso_parcel *parcels, int count)
{
    nccl_link &self = enter(link);
    LINK_TRY(cudaEventRecord(self.computed, self.compute));
    LINK_TRY(cudaStreamWaitEvent(self.stream, self.computed));
    LINK_TRY(self.calls.start_group());
    int result = 0;
    for (const iso_parcel *m = parcels; !result && m < parcels + count; m++)
        result =
            m->sends
                ? self.calls.send(m->data, m->bytes, nccl::BYTES, m->peer, self.communicator, self.stream)
                : self.calls.receive(m->data, m->bytes, nccl::BYTES, m->peer, self.communicator, self.stream);
    const int ended = self.calls.end_group();
    LINK_TRY(result ? result : ended);
    return self.report(cudaEventRecord(self.arrived[slot], self.stream));
}

/* A broken connection never finishes, and shows only in the communicator's state. */
iso_status wait_for(iso_link *link, int slot)
{
    nccl_link &self = enter(link);
    cudaError_t state;
    while ((state = cudaEventQuery(self.arrived[slot])) == cudaErrorNotReady) {
        int pending = 0;
        LINK_TRY(self.calls.pending_error(self.communicator, &pending));
        LINK_TRY(pending);
        sched_yield();
    }
    return self.report(state);
}

void close_link(iso_link *link, bool orderly)
{
    nccl_link &self = enter(link);
    if (orderly) {
        self.calls.destroy(self.communicator);
        self.communicator = nullptr;
    }
    delete &self;
}

struct card {
    cudaUUID_t gpu;
    bool declines, lacks_nccl;
};

/* All ranks come to the same `reason`, or to none. */
iso_status find_obstacle(nccl_link &self, iso_peers *peers, const char **reason)
{
    std::vector<card> cards(peers->count);
    card &own = cards[peers->rank];
    cudaDeviceProp properties;
    LINK_TRY(cudaGetDeviceProperties(&properties, self.index));
    const char *named = getenv("ISOBIT_NCCL");
    own.gpu = properties.uuid;
    own.declines = named && !strcmp(named, "off");
    own.lacks_nccl = !own.declines && !self.calls.load();
    if (const iso_status failed = peers->merge(peers, cards.data(), cards.size() * sizeof(card)))
        return failed;
    std::set<std::string> gpus;
    for (const card &c : cards) {
        const bool shared = !gpus.emplace(c.gpu.bytes, sizeof c.gpu.bytes).second;
        *reason = c.declines     ? "ISOBIT_NCCL is off"
                  : c.lacks_nccl ? "libnccl.so.2 cannot be loaded; set ISOBIT_NCCL to its path"
                  : shared       ? "ranks share a GPU"
                                 : *reason;
    }
    return ISO_OK;
}

/* NCCL connects two ranks when they first talk, and takes memory for it. That must come before the trainer
 * measures what is free. */
iso_status greet(nccl_link &self, const iso_peers *peers)
{
    char *bytes;
    LINK_TRY(cudaMalloc(&bytes, peers->count + 1));
    std::vector<iso_parcel> parcels;
    for (int peer = 0; peer < peers->count; peer++) {
        parcels.push_back({bytes + peers->count, 1, peer, true});
        parcels.push_back({bytes + peer, 1, peer, false});
    }
    iso_status status = post(&self, 0, parcels.data(), (int)parcels.size());
    if (!status && !(status = wait_for(&self, 0)))
        cudaFree(bytes); /* which would wait for ever behind a failed exchange */
    return status;
}

iso_status connect(nccl_link &self, iso_peers *peers)
{
    nccl::id id = {};
    if (!peers->rank)
        LINK_TRY(self.calls.make_id(&id));
    if (const iso_status failed = peers->merge(peers, &id, sizeof id))
        return failed;
    LINK_TRY(self.calls.join(&self.communicator, peers->count, id, peers->rank));
    int lowest, highest; /* transfers go ahead of the kernels that they are to hide behind */
    LINK_TRY(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    LINK_TRY(cudaStreamCreateWithPriority(&self.stream, cudaStreamNonBlocking, highest));
    LINK_TRY(cudaEventCreateWithFlags(&self.computed, cudaEventDisableTiming));
    for (cudaEvent_t &event : self.arrived)
        LINK_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return greet(self, peers);
}

} // namespace

iso_status open_nccl(cudaStream_t compute, void (*set_error)(const char *, ...), iso_peers *peers,
                     iso_link **link, const char **reason)
{
    auto made = std::make_unique<nccl_link>();
    nccl_link &self = *made;
    static_cast<iso_link &>(self) = {"NCCL", post, wait_for, close_link};
    self.set_error = set_error;
    self.compute = compute;
    *link = nullptr;
    *reason = nullptr;
    LINK_TRY(cudaGetDevice(&self.index));
    if (const iso_status failed = find_obstacle(self, peers, reason); failed || *reason)
        return failed;
    if (const iso_status failed = connect(self, peers))
        return failed;
    *link = made.release();
    return ISO_OK;
}

} // namespace iso
