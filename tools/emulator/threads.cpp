// Runs a grid on one host thread: a cluster at a time, each GPU thread as a coroutine. x86-64 only.
#include <immintrin.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "shared.h"

EmulatedThread* emulated;
static const char* const amd = getenv("SCULL_EMULATED_AMD");
const int emulated_lanes = amd && strncmp(amd, "gfx9", 4) == 0 ? 64 : 32;

namespace {

struct Barrier {
    int live = 0, arrived = 0, generation = 0, votes = 0, result = 0;
    // A wavefront goes on without the lanes that are parked at their block's barrier, which lists its wavefronts.
    int parked = 0;
    std::vector<Barrier*> wavefronts;
    void release_if_full() {
        if (arrived == 0 || arrived + parked < live) return;
        arrived = 0, generation++, result = votes, votes = 0;
        for (Barrier* wavefront : wavefronts) wavefront->parked = 0;
    }
};
struct Warp {
    Barrier barrier;
    unsigned values[2][64][8];
};
struct Copy {
    int offset, bytes, group;
    char data[16];
};
struct Fiber {
    EmulatedThread visible;
    void* stack_pointer;
    Barrier* barriers[3];
    int generations[3], exchanges, groups;
    Warp* warp;
    bool done;
    std::vector<Copy> copies;
};

constexpr size_t STACK = 128 << 10, MOST_THREADS = 4096;
Fiber* fiber;
void* scheduler;
void (*entry)(const void*);
const void* arguments;
std::vector<unsigned char*> memories;

__attribute__((naked, noinline)) void switch_stack(void**, void*) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
// Called through a pointer, so that the compiler assumes nothing about which registers survive.
void (*volatile transfer)(void**, void*) = switch_stack;

void start_fiber() {
    entry(arguments);
    fiber->done = true;
    for (Barrier* barrier : fiber->barriers) barrier->live--, barrier->release_if_full();
    emulated_yield();
}

void check(bool holds, const char* fault) {
    if (!holds) fprintf(stderr, "emulated kernel: %s\n", fault), abort();
}

unsigned char* shared_range(int offset, int bytes) {
    check(offset >= 0 && offset + bytes <= emulated->shared_bytes && offset % bytes == 0, "bad shared address");
    return emulated->shared + offset;
}

int swizzled(int offset) { return offset ^ (offset >> 7 & 7) << 4; }

// To the nearest, ties to even, as the copy engine does.
void round_to_tf32(unsigned& bits) {
    if ((bits & 0x7f800000) != 0x7f800000) bits = (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff;
}

// The dot product of 16 bytes with 16 bytes.
float dot(int kind, const void* a, const void* b) {
    auto widen = [kind](const void* items) {
        const __m128i bits = _mm_loadu_si128((const __m128i*)items);
        if (kind == 0) return _mm256_cvtph_ps(bits);
        if (kind == 1) return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
        return (__m256)_mm256_zextsi128_si256(_mm_and_si128(bits, _mm_set1_epi32(~0x1fff)));
    };
    const __m256 p = widen(a) * widen(b);
    const __m128 q = _mm256_castps256_ps128(p) + _mm256_extractf128_ps(p, 1);
    return (q[0] + q[1]) + (q[2] + q[3]);
}

const auto e4m3 = [] {
    std::vector<float> values(256, NAN);
    for (int code = 0; code < 127; code++) {
        values[code] = code < 8 ? ldexpf(code, -9) : ldexpf(8 + code % 8, code / 8 - 10), values[code + 128] = -values[code];
    }
    return values;
}();

void add_dot(int kind, float* sum, const void* a, const void* b) {
    for (int i = 0; kind == 5 && i < 16; i++) *sum += e4m3[((const unsigned char*)a)[i]] * e4m3[((const unsigned char*)b)[i]];
    if (kind == 5) return;
    if (kind < 3) return (void)(*sum += dot(kind, a, b));
    int total;
    memcpy(&total, sum, 4);
    for (int i = 0; i < 16; i++) {
        total += (kind == 3 ? ((const signed char*)a)[i] : ((const unsigned char*)a)[i]) * ((const signed char*)b)[i];
    }
    memcpy(sum, &total, 4);
}

} // namespace

void emulated_yield() { transfer(&fiber->stack_pointer, scheduler); }

void emulated_arrive(EmulatedScope scope) {
    Barrier& barrier = *fiber->barriers[scope];
    fiber->generations[scope] = barrier.generation;
    if (amd && scope == BLOCK) fiber->warp->barrier.parked++, fiber->warp->barrier.release_if_full();
    barrier.arrived++, barrier.release_if_full();
}

int emulated_wait(EmulatedScope scope) {
    while (fiber->barriers[scope]->generation == fiber->generations[scope]) emulated_yield();
    return fiber->barriers[scope]->result;
}

void emulated_vote(int value) { fiber->barriers[BLOCK]->votes |= value != 0; }

const unsigned (*emulated_exchange(const void* own, int bytes))[8] {
    auto values = fiber->warp->values[fiber->exchanges++ % 2];
    memcpy(values[emulated->thread.x % emulated_lanes], own, bytes);
    emulated_arrive(WARP), emulated_wait(WARP);
    return values;
}

unsigned char* emulated_cluster_memory(int rank) { return memories.at(rank); }

void emulated_copy(int offset, const void* source, int bytes, bool valid) {
    check((size_t)source % bytes == 0, "misaligned asynchronous copy");
    Copy copy = {offset, bytes, fiber->groups, {}};
    if (valid) memcpy(copy.data, source, bytes);
    memset(shared_range(offset, bytes), 0xff, bytes);
    fiber->copies.push_back(copy);
}

void emulated_commit() { fiber->groups++; }

void emulated_await(int pending) {
    std::erase_if(fiber->copies, [pending](const Copy& copy) {
        return copy.group < fiber->groups - pending && memcpy(emulated->shared + copy.offset, copy.data, copy.bytes);
    });
}

int emulated_copy_box(int offset, const EmulatedMap* map, const int* start, int dx, int dy, bool windows) {
    int x = start[1], y = windows ? start[2] : 0, image = windows ? start[3] : 0, rows = map->box[1];
    for (int axis = 2; !windows && axis < map->rank; axis++) rows *= map->box[axis];
    check(offset % 1024 == 0, "misaligned box");
    for (int row = 0; row < rows; row++) {
        int at[5] = {0, x + dx, y + dy, image};
        for (int axis = 1, rest = row; !windows && axis < map->rank; rest /= map->box[axis++]) {
            at[axis] = start[axis] + rest % map->box[axis];
        }
        const char* source = map->address;
        bool valid = true;
        for (int axis = 1; axis < map->rank; axis++) {
            valid &= at[axis] >= 0 && at[axis] < map->dims[axis], source += at[axis] * map->strides[axis];
        }
        for (int i = 0, bytes = map->item_bytes; i < map->box[0]; i++) {
            unsigned char* target = shared_range(swizzled(offset + row * 128 + i * bytes), bytes);
            if (valid && start[0] + i < map->dims[0]) memcpy(target, source + (start[0] + i) * bytes, bytes);
            else memset(target, 0, bytes);
            if (map->rounds_to_tf32) round_to_tf32(*(unsigned*)target);
        }
        if (windows && (x += map->steps[0]) >= map->dims[1] + map->upper[0]) {
            x = map->lower[0];
            if ((y += map->steps[1]) >= map->dims[2] + map->upper[1]) y = map->lower[1], image++;
        }
    }
    return rows * 128;
}

unsigned emulated_e4m3(float value) {
    unsigned code = value != value ? 127 : 0;
    for (; code < 126; code++) {
        const float tie = (e4m3[code] + e4m3[code + 1]) / 2;
        if (fabsf(value) < tie || (fabsf(value) == tie && code % 2 == 0)) break;
    }
    return code | std::signbit(value) << 7;
}

void emulated_mma(int kind, float* d, const unsigned* a, unsigned b0, unsigned b1) {
    const unsigned own[] = {a[0], a[1], a[2], a[3], b0, b1};
    const auto all = emulated_exchange(own, sizeof own);
    const int lane = emulated->thread.x % 32;
    for (int i = 0; i < 8; i++) {
        const int half = i / 4, row = lane / 4, column = lane % 4 * 2 + i % 2;
        unsigned left[4], right[4];
        for (int j = 0; j < 4; j++)
            left[j] = all[row * 4 + j][half * 2 + i / 2 % 2], right[j] = all[column * 4 + j][4 + half];
        add_dot(kind, d + i % 4, left, right);
    }
}

void emulated_wgmma(int kind, float* d, int columns, int a, int b, bool accumulate) {
    const int thread = emulated->thread.x % 128;
    for (int i = 0; i < columns / 2; i++) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + thread % 4 * 2 + i % 2;
        if (!accumulate) d[i] = 0;
        for (int byte = 0; byte < 32; byte += 16) {
            add_dot(kind, d + i, shared_range(swizzled(a + row * 128 + byte), 16),
                    shared_range(swizzled(b + column * 128 + byte), 16));
        }
    }
}

void emulated_wgmma_held(float* d, int columns, const unsigned* a, int b, bool accumulate) {
    const auto all = emulated_exchange(a, 16);
    const int lane = emulated->thread.x % 32;
    for (int i = 0; i < columns / 2; i++) {
        if (!accumulate) d[i] = 0;
        for (int half = 0; half < 2; half++) {
            unsigned left[4];
            for (int j = 0; j < 4; j++) left[j] = all[lane / 4 * 4 + j][half * 2 + i / 2 % 2];
            d[i] += dot(0, left, shared_range(swizzled(b + (i / 4 * 8 + lane % 4 * 2 + i % 2) * 128 + half * 16), 16));
        }
    }
}

void emulated_wgmma_transposed(int kind, float* d, int columns, const unsigned* a, int b, int panel_bytes) {
    const auto all = emulated_exchange(a, 16);
    const int lane = emulated->thread.x % 32;
    for (int i = 0; i < columns; i++) {
        const int half = i % 2, own = i / 2, column = own / 4 * 8 + lane % 4 * 2 + own % 2;
        unsigned left[4];
        unsigned short right[8];
        for (int j = 0; j < 4; j++) left[j] = all[lane / 4 * 4 + j][half * 2 + own / 2 % 2];
        for (int k = 0; k < 8; k++) {
            memcpy(right + k, shared_range(swizzled(b + column / 64 * panel_bytes + (half * 8 + k) * 128 + column % 64 * 2), 2), 2);
        }
        d[own] += dot(kind, left, right);
    }
}

void run_grid(void (*kernel)(const void*), const void* bytes, unsigned grid, unsigned threads, unsigned cluster,
              int shared) {
    static char* stacks = (char*)aligned_alloc(64, STACK * MOST_THREADS);
    check(threads % 32 == 0 && threads * cluster <= MOST_THREADS && grid % cluster == 0, "bad launch");
    entry = kernel, arguments = bytes;
    constexpr int GUARD = 1024;
    const unsigned lanes = emulated_lanes;
    memories.resize(cluster);
    for (auto& memory : memories) memory = (unsigned char*)aligned_alloc(1024, (shared / 1024 + 2) * 1024);
    std::vector<Fiber> fibers(threads * cluster);
    for (unsigned first = 0; first < grid; first += cluster) {
        Barrier whole;
        std::vector<Barrier> blocks(cluster);
        std::vector<Warp> warps((fibers.size() + lanes - 1) / lanes);
        for (auto memory : memories) memset(memory, 0xff, shared + GUARD);
        for (unsigned i = 0; i < fibers.size(); i++) {
            void** top = (void**)(stacks + (i + 1) * STACK - i % 64 * 576) - 2;
            *top = (void*)start_fiber;
            const EmulatedThread visible = {
                {i % threads}, {first + i / threads}, {grid}, memories[i / threads], shared};
            Warp& warp = warps[i / lanes];
            fibers[i] = {visible, top - 6, {&warp.barrier, &blocks[i / threads], &whole}, {}, 0, 0, &warp, false, {}};
            if (amd && i % lanes == 0) blocks[i / threads].wavefronts.push_back(&warp.barrier);
            for (Barrier* barrier : fibers[i].barriers) barrier->live++;
        }
        // A warp runs on until it meets a wider barrier, which exposes races between warps.
        while (whole.live > 0) {
            for (unsigned warp = 0; warp < warps.size(); warp++) {
                for (int seen = -1; seen != warps[warp].barrier.generation;) {
                    seen = warps[warp].barrier.generation;
                    for (size_t i = warp * lanes; i < (warp + 1) * lanes && i < fibers.size(); i++) {
                        fiber = &fibers[i];
                        if (!fiber->done) emulated = &fiber->visible, transfer(&scheduler, fiber->stack_pointer);
                    }
                }
            }
        }
        for (auto memory : memories) {
            for (int i = 0; i < GUARD; i++) check(memory[shared + i] == 0xff, "write past shared memory");
        }
    }
    for (auto memory : memories) free(memory);
}
