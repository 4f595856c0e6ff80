// A stand-in for libcuda that runs kernels on the host, at once and in order. Device memory starts as NaNs and ends at
// a protected page. Real GPU code loads too, and is skipped when launched.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <elf.h>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "shared.h"

void run_grid(void (*kernel)(const void*), const void* bytes, unsigned grid, unsigned threads, unsigned cluster,
              int shared);

namespace {

struct Node {
    std::function<void()> run;
    // Of a kernel.
    unsigned cluster, height;
    size_t index;
};
using Work = std::vector<Node>;
using Time = std::chrono::steady_clock::time_point;
struct Stream {
    Work* capture = nullptr;
    int priority = 0;
};
enum Kind { HOST = 1, DEVICE = 2, MANAGED = 3 };
struct Allocation {
    size_t bytes;
    Kind kind;
};
struct Kernel {
    void (*entry)(const void*);
    int argument_bytes, shared_limit;
    std::string name;
};
struct Attribute {
    int id, padding;
    unsigned value[16];
};
struct KernelNode {
    Kernel* kernel;
    unsigned grid[3], block[3], shared;
    char** arguments;
};
struct Launch {
    unsigned grid[3], block[3], shared;
    Stream* stream;
    Attribute* attributes;
    unsigned attribute_count;
};

constexpr size_t MEMORY = 8ull << 30;
constexpr int INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201;
constexpr int NOT_SUPPORTED = 801, INVALID_CLUSTER_SIZE = 912;
std::recursive_mutex lock;
std::map<char*, Allocation> allocations;
size_t allocated, persisting;
Stream default_stream;
thread_local void* context;

int capability() { return atoi(getenv("SCULL_EMULATED_CAPABILITY") ?: "90"); }
int cuda_version() { return atoi(getenv("SCULL_EMULATED_CUDA") ?: "13000"); }
int largest_cluster() { return capability() >= 90 ? atoi(getenv("SCULL_EMULATED_CLUSTER") ?: "8") : 0; }
int shared_limit() {
    const int card = capability();
    if (card < 80) return (card < 70 ? 48 : card < 75 ? 96 : 64) << 10;
    return (card == 80 || card == 87 ? 163 : card >= 90 && card < 120 ? 227 : 99) << 10;
}
// Maxwell and Jetson Orin do not page managed memory.
bool pages() { return capability() >= 60 && capability() != 87; }
size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

Stream* named(Stream* stream) { return (size_t)stream > 2 ? stream : &default_stream; }

int queue(Stream* stream, std::function<void()> work, unsigned cluster = 1, unsigned height = 1) {
    const std::lock_guard guard(lock);
    if (named(stream)->capture) stream->capture->push_back({work, cluster, height, stream->capture->size()});
    else work();
    return 0;
}

int encode(EmulatedMap* map, int type, unsigned rank, const char* address, const size_t* dims, const size_t* strides) {
    *map = {}, map->rank = rank;
    map->address = address, map->item_bytes = type == 0 ? 1 : type == 6 || type == 9 ? 2 : 4, map->rounds_to_tf32 = type == 11;
    for (unsigned axis = 0; axis < rank; axis++) {
        map->dims[axis] = dims[axis], map->strides[axis] = axis ? strides[axis - 1] : 0;
        if (dims[axis] == 0 || map->strides[axis] % 16) return INVALID_VALUE;
    }
    return (size_t)address % 16 ? INVALID_VALUE : 0;
}

} // namespace

int emulated_queue(void* stream, std::function<void()> work) { return queue((Stream*)stream, work); }

#define ACCEPT(name) \
    int name() { return 0; }

extern "C" {
// clang-format off
ACCEPT(cuInit)
ACCEPT(cuDevicePrimaryCtxRelease_v2)
ACCEPT(cuCtxSynchronize)
ACCEPT(cuCtxResetPersistingL2Cache)
ACCEPT(cuStreamQuery)
ACCEPT(cuStreamSynchronize)
ACCEPT(cuStreamWaitEvent)
ACCEPT(cuEventQuery)
ACCEPT(cuEventSynchronize)
ACCEPT(cuModuleUnload)
ACCEPT(cuGraphUpload)
// clang-format on

// The real NVRTC asks any driver it finds for a cache.
int cuGetExportTable() { return INVALID_VALUE; }
int cuGetErrorName(int, const char** text) { return *text = "emulated", 0; }
int cuGetErrorString(int, const char** text) { return *text = "the emulator refused", 0; }
int cuDriverGetVersion(int* version) { return *version = cuda_version(), 0; }
int cuDeviceGetCount(int* count) { return *count = !getenv("SCULL_EMULATED_AMD"), 0; }
int cuDeviceGet(int* device, int) { return *device = 0; }
int cuDeviceGetName(char* name, int bytes, int) { return snprintf(name, bytes, "Emulated GPU"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = MEMORY, 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
    const int multiprocessors = atoi(getenv("SCULL_EMULATED_MULTIPROCESSORS") ?: "132");
    std::map<int, int> values = {{1, 1024},
                                 {2, 1024},
                                 {3, 1024},
                                 {4, 64},
                                 {5, 0x7fffffff},
                                 {6, 65535},
                                 {7, 65535},
                                 {8, 48 << 10},
                                 {10, 32},
                                 {13, 1000000},
                                 {16, multiprocessors},
                                 {36, 1000000},
                                 {37, 512},
                                 {38, 50 << 20},
                                 {39, 2048},
                                 {75, capability() / 10},
                                 {76, capability() % 10},
                                 {81, shared_limit() + 1024},
                                 {83, 1},
                                 {89, pages()},
                                 {97, shared_limit()},
                                 {108, capability() >= 80 ? 30 << 20 : 0},
                                 {109, capability() >= 80 ? 128 << 20 : 0},
                                 {120, largest_cluster() > 0}};
    return *value = values[which], 0;
}
int cuDevicePrimaryCtxRetain(void** handle, int) { return *handle = &lock, 0; }
int cuCtxGetCurrent(void** handle) { return *handle = context, 0; }
int cuCtxPushCurrent_v2(void* handle) { return context = handle, 0; }
int cuCtxPopCurrent_v2(void**) { return context = nullptr, 0; }
int cuCtxGetDevice(int* device) { return *device = 0, context ? 0 : INVALID_CONTEXT; }
int cuCtxGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
int cuCtxGetLimit(size_t* bytes, int) { return *bytes = persisting, 0; }
int cuCtxSetLimit(int, size_t bytes) { return persisting = bytes, 0; }

int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = MEMORY - allocated, *total = MEMORY, 0; }
int cuMemAlloc_v2(char** address, size_t bytes) {
    const std::lock_guard guard(lock);
    if (bytes > MEMORY - allocated) return OUT_OF_MEMORY;
    bytes = round_up(bytes, 256);
    const size_t pages = round_up(bytes, 4096);
    char* start = (char*)mmap(nullptr, pages + 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
    mprotect(start, pages, PROT_READ | PROT_WRITE), memset(start, 0xff, pages);
    allocations[*address = start + pages - bytes] = {bytes, DEVICE};
    return allocated += bytes, 0;
}
int cuMemAllocManaged(char** address, size_t bytes, unsigned) {
    const std::lock_guard guard(lock);
    return cuMemAlloc_v2(address, bytes) ?: (allocations[*address].kind = MANAGED, 0);
}
int cuMemFree_v2(char* address) {
    const std::lock_guard guard(lock);
    const size_t bytes = allocations.extract(address).mapped().bytes, pages = round_up(bytes, 4096);
    return allocated -= bytes, munmap(address + bytes - pages - 4096, pages + 8192);
}
int cuMemHostAlloc(char** address, size_t bytes, unsigned) {
    const std::lock_guard guard(lock);
    return allocations[*address = (char*)aligned_alloc(256, round_up(bytes, 256))] = {bytes, HOST}, 0;
}
int cuMemFreeHost(char* address) {
    const std::lock_guard guard(lock);
    return allocations.erase(address), free(address), 0;
}
int cuMemHostRegister_v2(char* address, size_t bytes, unsigned) {
    const std::lock_guard guard(lock);
    return allocations[address] = {bytes, HOST}, 0;
}
int cuMemHostUnregister(char* address) {
    const std::lock_guard guard(lock);
    return allocations.erase(address), 0;
}
int cuPointerGetAttributes(unsigned count, const int* names, void** slots, char* address) {
    const std::lock_guard guard(lock);
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin() || (--found, address >= found->first + found->second.bytes)) return 0;
    const auto [bytes, kind] = found->second;
    for (unsigned i = 0; i < count; i++) {
        if (names[i] == 2) *(int*)slots[i] = kind == HOST ? HOST : DEVICE;
        if (names[i] == 8) *(int*)slots[i] = kind == MANAGED;
        if (names[i] == 9) *(int*)slots[i] = 0;
        if (names[i] == 11) *(char**)slots[i] = found->first;
        if (names[i] == 12) *(size_t*)slots[i] = bytes;
    }
    return 0;
}
int cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
    return queue(stream, [=] { memcpy(to, from, bytes); });
}
int cuMemcpyPeerAsync(void* to, void*, const void* from, void*, size_t bytes, Stream* stream) {
    return cuMemcpyAsync(to, from, bytes, stream);
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return cuMemcpyAsync(to, from, bytes, stream);
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return cuMemcpyAsync(to, from, bytes, stream);
}
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, Stream* stream) {
    return queue(stream, [=] { memset(to, value, bytes); });
}

int cuStreamCreateWithPriority(Stream** stream, unsigned, int priority) {
    return *stream = new Stream{nullptr, priority}, 0;
}
int cuStreamGetPriority(Stream* stream, int* priority) { return *priority = named(stream)->priority, 0; }
int cuStreamGetCtx(Stream*, void** handle) { return *handle = &lock, 0; }
int cuStreamIsCapturing(Stream* stream, int* status) { return *status = named(stream)->capture != nullptr, 0; }
int cuStreamDestroy_v2(Stream* stream) { return delete stream, 0; }
int cuStreamBeginCapture_v2(Stream* stream, int) { return stream->capture = new Work, 0; }
int cuStreamEndCapture(Stream* stream, Work** graph) { return *graph = stream->capture, stream->capture = nullptr, 0; }
int cuGraphInstantiateWithFlags(Work** executable, Work* graph, size_t) { return *executable = new Work(*graph), 0; }
int cuGraphDestroy(Work* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Work* graph) { return delete graph, 0; }
int cuGraphLaunch(Work* graph, Stream* stream) {
    return queue(stream, [=] {
        for (auto& node : *graph) node.run();
    });
}
int cuEventCreate(Time** event, unsigned) { return *event = new Time, 0; }
int cuEventDestroy_v2(Time* event) { return delete event, 0; }
int cuEventRecord(Time* event, Stream* stream) {
    return queue(stream, [=] { *event = std::chrono::steady_clock::now(); });
}
int cuEventElapsedTime(float* ms, Time* start, Time* end) {
    return *ms = std::chrono::duration<float, std::milli>(*end - *start).count(), 0;
}

int cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
    if (image->e_machine != EM_X86_64) return *module = nullptr, 0;
    static int serial;
    const std::lock_guard guard(lock);
    // The loader knows a library by its path, so no path is used twice.
    const std::string path = "/tmp/scull-kernel-" + std::to_string(getpid()) + "-" + std::to_string(serial++);
    FILE* file = fopen(path.c_str(), "wbx");
    if (!file) return INVALID_IMAGE;
    fwrite(image, 1, image->e_shoff + image->e_shnum * image->e_shentsize, file), fclose(file);
    *module = dlopen(path.c_str(), RTLD_NOW);
    unlink(path.c_str());
    return *module ? 0 : (fprintf(stderr, "%s\n", dlerror()), INVALID_IMAGE);
}
int cuModuleGetFunction(Kernel** kernel, void* module, const char* name) {
    *kernel = new Kernel{nullptr, 0, 48 << 10, name};
    if (module)
        (*kernel)->entry = (void (*)(const void*))dlsym(module, "entry"),
        (*kernel)->argument_bytes = *(int*)dlsym(module, "argument_bytes");
    return 0;
}
int cuFuncSetAttribute(Kernel* kernel, int which, int value) {
    if (which == 8) kernel->shared_limit = value;
    return kernel->shared_limit > shared_limit() ? INVALID_VALUE : 0;
}
int cuOccupancyMaxPotentialClusterSize(int* blocks, Kernel* kernel, const Launch* launch) {
    return *blocks = largest_cluster(), (int)launch->shared > kernel->shared_limit ? INVALID_VALUE : 0;
}
int cuLaunchKernelEx(const Launch* given, Kernel* kernel, char** arguments, void**) {
    const Launch launch = *given;
    unsigned cluster = 1;
    for (unsigned i = 0; i < launch.attribute_count; i++) {
        if (capability() < (launch.attributes[i].id == 1 ? 80 : 90)) return INVALID_VALUE;
        if (launch.attributes[i].id == 6 && named(launch.stream)->capture && cuda_version() < 12030) {
            return NOT_SUPPORTED;
        }
        if (launch.attributes[i].id == 4) cluster = launch.attributes[i].value[0];
    }
    if ((int)launch.shared > kernel->shared_limit) return INVALID_VALUE;
    if (cluster > 1 && (int)cluster > largest_cluster()) return INVALID_CLUSTER_SIZE;
    if (!kernel->entry) return queue(launch.stream, [] {}, cluster, launch.grid[1]);
    if (const char* folder = getenv("SCULL_EMULATED_LAUNCHES")) {
        if (FILE* mark = fopen((folder + ("/" + kernel->name)).c_str(), "w")) fclose(mark);
    }
    const std::vector<char> bytes(arguments[0], arguments[0] + kernel->argument_bytes);
    const auto run = [=] { run_grid(kernel->entry, bytes.data(), launch.grid[0], launch.block[0], cluster, launch.shared); };
    return queue(launch.stream, run, cluster, launch.grid[1]);
}
// Last first, since no order is promised.
int cuGraphGetNodes(Work* graph, Node** nodes, size_t* count) {
    for (size_t i = 0; i < *count; i++) nodes[i] = i < graph->size() ? &graph->rbegin()[i] : nullptr;
    return 0;
}
int cuGraphKernelNodeGetParams_v2(const Node* node, KernelNode* launch) {
    return node ? (launch->grid[1] = node->height, 0) : INVALID_VALUE;
}
int cuGraphExecKernelNodeSetParams_v2(Work* graph, const Node* source, const KernelNode* given) {
    const KernelNode launch = *given;
    if ((int)launch.shared > launch.kernel->shared_limit) return INVALID_VALUE;
    if (launch.grid[0] % source->cluster) return INVALID_CLUSTER_SIZE;
    if (!launch.kernel->entry) return 0;
    const std::vector<char> bytes(launch.arguments[0], launch.arguments[0] + launch.kernel->argument_bytes);
    graph->at(source->index).run = [=, cluster = source->cluster] {
        run_grid(launch.kernel->entry, bytes.data(), launch.grid[0], launch.block[0], cluster, launch.shared);
    };
    return 0;
}

int cuTensorMapEncodeTiled(EmulatedMap* map, int type, unsigned rank, const char* address, const size_t* dims,
                           const size_t* strides, const unsigned* box) {
    const int status = encode(map, type, rank, address, dims, strides);
    for (unsigned axis = 0; axis < rank; axis++) map->box[axis] = box[axis];
    return status;
}
int cuTensorMapEncodeIm2col(EmulatedMap* map, int type, unsigned rank, const char* address, const size_t* dims,
                            const size_t* strides, const int* lower, const int* upper, unsigned channels,
                            unsigned pixels, const unsigned* steps) {
    const int status = encode(map, type, rank, address, dims, strides);
    for (int i = 0; i < 2; i++) map->lower[i] = lower[i], map->upper[i] = upper[i], map->steps[i] = steps[i + 1];
    return map->box[0] = channels, map->box[1] = pixels, status;
}
}
