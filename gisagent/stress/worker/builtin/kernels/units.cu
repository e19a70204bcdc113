// The unit test. Every block does the same work on an SM of its own, and the host compares them.
//
// A block has four groups of four warps, and each group runs one unit. A thread draws its operands
// from the seed, and folds every result into its checksums: no result is added to another in
// floating point, where a wrong low bit could be rounded away. Only the heater does that, and it is
// no unit's test. ../layout.py mirrors the structs.

#include <instructions.cuh>

enum { THREADS = 512, GROUP_THREADS = 128, GROUPS = THREADS / GROUP_THREADS, L2_ROWS = 8 };
enum { COMMON_WORDS = 56, KEPT_WORDS = 50 };
const u32 EVERY_SM = ~0u;

// In the order of ../units.py.
enum Unit {
    FP64, FP32, FP16, INT32, SFU, TENSOR_FP64, TENSOR_TF32, TENSOR_FP16, TENSOR_BF16, TENSOR_INT8,
    TENSOR_FP8, SHARED_MEMORY, SHUFFLE, ATOMICS, L2_CACHE, HEATER, FP16_IN_BOTH_PIPES,
};

// An operand is `random & drawn | fixed`, which is how the host chooses a range of values.
// Even and odd words have their own masks, for the two halves of a double.
struct Operand {
    u32 drawn[2], fixed[2];
};

struct Group {
    u32 unit, steps;
    Operand a, b, c;
};

// Corrupts the addend of one thread before it computes. With no bits, there is no fault.
struct Injection {
    u32 sm, thread, set, flip;
};

struct Launch {
    u32 seed, shared_rows;
    Injection injection;
    Group groups[GROUPS];
    // The right operands of FP64 and FP32, which are the same for all threads. With all three
    // operands in a thread's registers, the register file could not keep these pipes busy.
    alignas(8) u32 common[2][COMMON_WORDS];
};

struct GroupReport {
    // The seed proves that this launch wrote the record. A preempted block may change its SM.
    u32 seed, first_sm, last_sm, cycles, terms, result_words, flops_per_step;
};

struct Checksums {
    // The XOR of all results, by word: one wrong result changes just its own wrong bits.
    u32 bits[4];
    // Depends on every step, so it shows the errors that cancel in `bits`.
    u32 chain;
};

struct Record {
    GroupReport groups[GROUPS];
    Checksums threads[THREADS];
};

// Marsaglia's multiply-with-carry generator, which costs one multiplication.
struct Random {
    u64 state;

    __device__ Random(u32 seed, u32 thread) {
        state = (u64)seed << 32 | (thread + 1);
        for (int round = 0; round < 2; round++) state = (state ^ state >> 31) * 0x9E3779B97F4A7C15;
    }

    template <int WORDS> __device__ void draw(const Operand &range, u32 (&words)[WORDS]) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            state = (state & 0xFFFFFFFF) * 4294957665u + (state >> 32);
            words[i] = ((u32)state & range.drawn[i % 2]) | range.fixed[i % 2];
        }
    }
};

// The memory that a thread has to itself: its column of each row.
struct Scratch {
    u32 shared_rows;
    uint4 *l2;
};

// A unit holds WIDTH right operands, and applies each to a new left operand in every step. WIDTH is
// odd, as the number of steps is, so that a bit that is wrong in every result does not cancel.
template <class Instruction, int RIGHT_OPERANDS> struct Arithmetic : Instruction {
    enum { WIDTH = RIGHT_OPERANDS };
    __device__ Arithmetic(Scratch, const u32 (*)[Instruction::B], const u32 *) {}
};

struct Integers {
    enum { A = 1, B = 1, C = 1, D = 4, TERMS = 1, FLOPS = 0 };
    APPLY {
        d[0] = a[0] * b[0] + c[0];
        d[1] = __umulhi(a[0], b[0]);
        d[2] = __funnelshift_l(a[0], b[0], b[0]);
        d[3] = min(a[0], b[0]) - (a[0] | b[0]) + c[0];
    }
};

struct SpecialFunctions {
    enum { A = 1, B = 1, C = 1, D = 6, TERMS = 1, FLOPS = 0 };
    APPLY {
        u32 x = a[0] ^ b[0] ^ c[0], size = x & 0x7FFFFFFF;
        d[0] = rsqrt_approx(size), d[1] = ex2_approx(x), d[2] = lg2_approx(size);
        d[3] = sin_approx(x), d[4] = cos_approx(x), d[5] = rcp_approx(x);
    }
};

// A value goes to another lane, which adds its own number, and comes back.
struct Shuffle {
    enum { A = 1, B = 1, C = 1, D = 1, TERMS = 1, FLOPS = 0, WIDTH = 7 };
    u32 distance = 0;
    __device__ Shuffle(Scratch, const u32 (*)[B], const u32 *) {}

    __device__ void apply(const u32 *a, const u32 *b, const u32 *c, u32 *d) {
        u32 lane = threadIdx.x % 32;
        distance = (distance + 1) % 32;
        u32 visitor = __shfl_xor_sync(~0u, a[0] ^ b[0] ^ c[0], distance);
        d[0] = __shfl_sync(~0u, visitor + lane, lane ^ distance);
    }
};

struct SharedRows {
    u32 rows;
    __device__ SharedRows(Scratch scratch) : rows(scratch.shared_rows) {}
    __device__ uint4 load(u32 row) { return load_shared(row * THREADS + threadIdx.x); }
    __device__ void store(u32 row, uint4 v) { store_shared(row * THREADS + threadIdx.x, v); }
};

struct L2Rows {
    u32 rows = L2_ROWS;
    uint4 *column;
    __device__ L2Rows(Scratch scratch) : column(scratch.l2) {}
    __device__ uint4 load(u32 row) { return load_l2(column + row * THREADS); }
    __device__ void store(u32 row, uint4 v) { store_l2(column + row * THREADS, v); }
};

// Reads what it wrote a lap earlier, so that two addresses that reach one cell are noticed.
template <class Rows> struct Storage : Rows {
    enum { A = 4, B = 1, C = 4, D = 4, TERMS = 1, FLOPS = 0, WIDTH = 3 };
    u32 row = 0;

    __device__ Storage(Scratch scratch, const u32 (*)[B], const u32 *c) : Rows(scratch) {
#pragma unroll 1
        for (u32 each = 0; each < this->rows; each++)
            this->store(each, make_uint4(c[0] + each, c[1], c[2], c[3]));
    }

    __device__ void apply(const u32 *a, const u32 *b, const u32 *c, u32 *d) {
        uint4 old = this->load(row);
        d[0] = old.x, d[1] = old.y, d[2] = old.z, d[3] = old.w;
        this->store(row, make_uint4(a[0] ^ b[0] ^ c[0], a[1] ^ b[0] ^ c[1], a[2] ^ b[0] ^ c[2],
                                    a[3] ^ b[0] ^ c[3]));
        row = row + 1 == this->rows ? 0 : row + 1;
    }
};

// On cells of the thread's own: the order of two threads' atomics would differ from SM to SM.
struct Atomics {
    enum { A = 1, B = 1, C = 1, D = 4, TERMS = 1, FLOPS = 0, WIDTH = 1 };
    u32 *cells[2];

    __device__ Atomics(Scratch scratch, const u32 (*)[B], const u32 *c)
        : cells{&shared_words[threadIdx.x].x, &scratch.l2->x} {
        for (int i = 0; i < 2; i++) atomicExch(cells[i], c[0]);
    }

    __device__ void apply(const u32 *a, const u32 *b, const u32 *, u32 *d) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            atomicAdd(cells[i], a[0]);
            d[2 * i] = atomicXor(cells[i], b[0]);
            d[2 * i + 1] = atomicCAS(cells[i], d[2 * i] ^ b[0], d[2 * i] + b[0]);
        }
    }
};

#ifdef HAS_WARPGROUPS
struct WarpgroupFp8 {
    enum { A = 4, B = 1, C = 4, D = 4, TERMS = 32, FLOPS = 2 * 16 * 8 * 32, WIDTH = 3 };
    u32 (*tiles)[TILE_WORDS];
    u32 next = 0;

    __device__ WarpgroupFp8(Scratch, const u32 (*b)[B], const u32 *) {
        __shared__ __align__(128) u32 all_tiles[GROUPS][WIDTH][TILE_WORDS];
        u32 group = threadIdx.x / GROUP_THREADS, place = threadIdx.x % GROUP_THREADS;
        tiles = all_tiles[group];
        if (place < TILE_WORDS)
            for (int i = 0; i < WIDTH; i++) tiles[i][place] = b[i][0];
        publish_tiles(group);
    }

    __device__ void apply(const u32 *a, const u32 *, const u32 *c, u32 *d) {
        for (int i = 0; i < D; i++) d[i] = c[i];
        warpgroup_mma_fp8(a, tiles[next], d);
        next = (next + 1) % WIDTH;
    }
};
#endif

// The heater sums several matrix products before it folds them. Folding each one, as a unit's test
// does, leaves the tensor cores half idle, and the card below its power limit.
#if defined(HAS_WARPGROUPS)
// Only `wgmma` keeps Hopper's busy. A tile is this group's part of a row of shared memory.
struct Heater {
    enum { TILES = 8, A = 4, B = 4 * TILES, C = 1, D = 4, WIDTH = 1 };
    enum { TERMS = 16 * TILES, FLOPS = 2 * 16 * 64 * TERMS };
    u32 group = __shfl_sync(~0u, threadIdx.x / GROUP_THREADS, 0), sums[32] = {};

    __device__ Heater(Scratch scratch, const u32 (*b)[B], const u32 *) {
#pragma unroll
        for (int i = 0; i < B; i += 4)
            SharedRows(scratch).store(i / 4, make_uint4(b[0][i], b[0][i + 1], b[0][i + 2], b[0][i + 3]));
        publish_tiles(group);
    }

    __device__ void apply(const u32 *a, const u32 *, const u32 *, u32 *d) {
        warpgroup_sum_fp16<TILES>(a, shared_words + group * GROUP_THREADS, THREADS, sums);
#pragma unroll
        for (int i = 0; i < 32; i++) d[i / 8] = sums[i] ^ (i % 8 ? d[i / 8] : 0);
    }
};
#elif defined(HAS_TENSOR_FP16)
struct Heater {
    enum { PRODUCTS = 5, A = MmaFp16::A, B = PRODUCTS * MmaFp16::B, C = MmaFp16::C, D = C, WIDTH = 5 };
    enum { TERMS = PRODUCTS * MmaFp16::TERMS, FLOPS = PRODUCTS * MmaFp16::FLOPS };
    __device__ Heater(Scratch, const u32 (*)[B], const u32 *) {}

    APPLY {
#pragma unroll
        for (int i = 0; i < PRODUCTS; i++) MmaFp16::apply(a, b + i * MmaFp16::B, i ? d : c, d);
    }
};
#endif

// The operands that a thread keeps for a whole launch. They are drawn in one place for all units,
// because drawing them in each was a third of the code that the driver must compile.
struct Kept {
    u32 b[KEPT_WORDS], c[8];
};

template <Unit NAME, class U>
__device__ void run(const Launch &launch, const Group &group, Injection injection, Scratch scratch,
                    Random random, const Kept &kept, GroupReport &report, Checksums &checksums) {
    static_assert(U::WIDTH % 2 == 1, "an even number of equal errors would cancel");
    static_assert(U::WIDTH * U::B <= (NAME <= FP32 ? COMMON_WORDS : KEPT_WORDS), "too few operands");
    static_assert(U::C * sizeof(u32) <= sizeof(kept.c), "too few addends");
    u32 a[U::A], b[U::WIDTH][U::B], c[U::C], d[U::D], bits[U::D] = {}, chain = 0;
    const u32 *right = NAME <= FP32 ? launch.common[NAME] : kept.b;
#pragma unroll
    for (int i = 0; i < U::WIDTH * U::B; i++) b[i / U::B][i % U::B] = right[i];
#pragma unroll
    for (int i = 0; i < U::C; i++) c[i] = kept.c[i];
    u32 &signed_word = c[U::C > 1];  // A double has its sign in the second word.
    signed_word = (signed_word | injection.set) ^ injection.flip;

    U unit(scratch, b, c);
#pragma unroll 1
    for (u32 step = 0; step < group.steps; step++) {
        random.draw(group.a, a);
#pragma unroll
        for (int j = 0; j < U::WIDTH; j++) {
            unit.apply(a, b[j], c, d);
#pragma unroll
            for (int i = 0; i < U::D; i++) bits[i] ^= d[i];
        }
        chain = __funnelshift_l(chain, chain, 1);
#pragma unroll
        for (int i = 0; i < U::D; i++) chain += bits[i];
    }

#pragma unroll
    for (int i = 0; i < 4 && i < U::D; i++) checksums.bits[i] = bits[i];
    checksums.chain = chain;
    report.terms = U::TERMS;
    report.result_words = U::D;
    report.flops_per_step = U::FLOPS * U::WIDTH * (GROUP_THREADS / 32);
}

template <bool ONLY_FP16>
__device__ void test(const Launch &launch, Record *records, uint4 *l2_scratch) {
    GroupReport report = {launch.seed, sm_id(), 0, cycles()};
    Checksums checksums = {};
    u32 thread = threadIdx.x;
    Scratch scratch = {launch.shared_rows, l2_scratch + blockIdx.x * L2_ROWS * THREADS + thread};

    // The shuffle tells the compiler that a whole warp takes the same path.
    u32 group_number = __shfl_sync(~0u, thread / GROUP_THREADS, 0);
    Group group = launch.groups[0];
#pragma unroll
    for (u32 each = 1; each < GROUPS; each++)
        if (each == group_number) group = launch.groups[each];
    Injection injection = launch.injection;
    if (injection.thread != thread || (injection.sm != report.first_sm && injection.sm != EVERY_SM))
        injection = {};
    Random random(launch.seed, thread);
    Kept kept;
    random.draw(group.b, kept.b);
    random.draw(group.c, kept.c);

#define UNIT(name, ...)                                                                        \
    case name:                                                                                 \
        if constexpr ((name == FP16_IN_BOTH_PIPES) == ONLY_FP16)                               \
            run<name, __VA_ARGS__>(launch, group, injection, scratch, random, kept, report,    \
                                   checksums);                                                 \
        break;
    switch (group.unit) {
        // A wide step spends little of its time on drawing operands.
        UNIT(FP64, Arithmetic<Fma64, 23>)
        UNIT(FP32, Arithmetic<Fma32, 47>)
        UNIT(INT32, Arithmetic<Integers, 7>)
        UNIT(SFU, Arithmetic<SpecialFunctions, 3>)
        UNIT(SHARED_MEMORY, Storage<SharedRows>)
        UNIT(SHUFFLE, Shuffle)
        UNIT(ATOMICS, Atomics)
        UNIT(L2_CACHE, Storage<L2Rows>)
#ifdef HAS_FP16
        UNIT(FP16, Arithmetic<Fma16, 47>)
        UNIT(FP16_IN_BOTH_PIPES, Arithmetic<Fma16, 47>)
#endif
#ifdef HAS_TENSOR_FP16
        UNIT(TENSOR_FP16, Arithmetic<MmaFp16, 17>)
        UNIT(HEATER, Heater)
#endif
#ifdef HAS_TENSOR_INT8
        UNIT(TENSOR_INT8, Arithmetic<MmaInt8, 17>)
#endif
#ifdef HAS_AMPERE_TENSORS
        UNIT(TENSOR_FP64, Arithmetic<MmaFp64, 7>)
        UNIT(TENSOR_TF32, Arithmetic<MmaTf32, 17>)
        UNIT(TENSOR_BF16, Arithmetic<MmaBf16, 17>)
#endif
#ifdef HAS_TENSOR_FP8
        UNIT(TENSOR_FP8, Arithmetic<MmaFp8, 11>)
#endif
#ifdef HAS_WARPGROUPS
        UNIT(TENSOR_FP8, WarpgroupFp8)
#endif
    }

    report.last_sm = sm_id();
    report.cycles = cycles() - report.cycles;
    Record &record = records[blockIdx.x];
    record.threads[thread] = checksums;
    if (thread % GROUP_THREADS == 0) record.groups[group_number] = report;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    test_units(Launch launch, Record *records, uint4 *l2_scratch) {
    test<false>(launch, records, l2_scratch);
}

// Ampere and Hopper have a second fp16 pipe, in the tensor core. The assembler uses it only in a
// kernel that has no matrix instruction.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    test_fp16(Launch launch, Record *records, uint4 *l2_scratch) {
    test<true>(launch, records, l2_scratch);
}
