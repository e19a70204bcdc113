// The memory test: one pass checks the last pattern and writes the next.
// ../layout.py mirrors the structs.

typedef unsigned int u32;
typedef unsigned long long u64;

// On an H200, one pair of words for each thread reached 86% of the bandwidth, and two to eight 82%.
enum { MEMORY_THREADS = 256, PAIRS = 1, CHUNK_PAIRS = MEMORY_THREADS * PAIRS, KEPT_FAULTS = 16 };

// The multiplier is 0 for the same value everywhere, 1 for a word's own offset, and large and odd
// for random data. Unless it is 0, no two words hold the same value.
struct Pattern {
    u64 multiplier, key;

    __device__ u64 at(u64 offset) const {
        u64 spread = offset * multiplier;
        return spread ^ spread >> 32 ^ key;
    }
};

struct Pass {
    // Of the first word, within all the tested memory.
    u64 offset;
    // Block n visits chunk (n * stride + start) % chunks: upwards, downwards or scattered.
    u64 stride, start;
    Pattern checked, written;
    u32 checks, writes;
};

struct MemoryFault {
    u64 offset, expected, got;
};

struct MemoryFaults {
    u64 count;
    MemoryFault first[KEPT_FAULTS];
};

__device__ void check(u64 offset, u64 expected, u64 got, MemoryFaults *faults) {
    if (got == expected) return;
    u64 number = atomicAdd(&faults->count, 1ull);
    if (number < KEPT_FAULTS) faults->first[number] = {offset, expected, got};
}

extern "C" __global__ void __launch_bounds__(MEMORY_THREADS)
    test_memory(Pass pass, ulonglong2 *pairs, MemoryFaults *faults) {
    u64 first = (blockIdx.x * pass.stride + pass.start) % gridDim.x * CHUNK_PAIRS + threadIdx.x;
    // All loads come first, so that they are in flight together.
    ulonglong2 read[PAIRS];
    if (pass.checks) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) read[i] = pairs[first + i * MEMORY_THREADS];
    }
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        u64 index = first + i * MEMORY_THREADS, offset = pass.offset + 16 * index;
        if (pass.checks) {
            check(offset, pass.checked.at(offset), read[i].x, faults);
            check(offset + 8, pass.checked.at(offset + 8), read[i].y, faults);
        }
        if (pass.writes)
            pairs[index] = make_ulonglong2(pass.written.at(offset), pass.written.at(offset + 8));
    }
}
