// The instructions under test, as PTX. Each is `volatile`, or the compiler would drop twin work.
//
// A struct describes one instruction: how many 32-bit words a thread holds of the operands (A, B,
// C) and of the result (D), the products in each sum (TERMS), and a warp's arithmetic (FLOPS).

typedef unsigned int u32;
typedef unsigned long long u64;

extern __shared__ uint4 shared_words[];

__device__ u32 sm_id() {
    u32 id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    return id;
}

__device__ u32 cycles() {
    u32 now;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
    return now;
}

__device__ double as_double(const u32 *words) { return __hiloint2double(words[1], words[0]); }

__device__ void split(double value, u32 *words) {
    words[0] = __double2loint(value);
    words[1] = __double2hiint(value);
}

__device__ uint4 load_shared(u32 index) {
    uint4 v;
    asm volatile("ld.volatile.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"((u32)__cvta_generic_to_shared(shared_words + index)));
    return v;
}

__device__ void store_shared(u32 index, uint4 v) {
    asm volatile("st.volatile.shared.v4.u32 [%0], {%1,%2,%3,%4};"
                 :
                 : "r"((u32)__cvta_generic_to_shared(shared_words + index)), "r"(v.x), "r"(v.y),
                   "r"(v.z), "r"(v.w));
}

// A volatile access passes by the L1 cache.
__device__ uint4 load_l2(const uint4 *address) {
    uint4 v;
    asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(__cvta_generic_to_global(address)));
    return v;
}

__device__ void store_l2(uint4 *address, uint4 v) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1,%2,%3,%4};"
                 :
                 : "l"(__cvta_generic_to_global(address)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

#define SPECIAL_FUNCTION(name)                                                  \
    __device__ u32 name##_approx(u32 x) {                                       \
        u32 y;                                                                  \
        asm volatile(#name ".approx.ftz.f32 %0, %1;" : "=r"(y) : "r"(x));       \
        return y;                                                               \
    }
SPECIAL_FUNCTION(rsqrt)
SPECIAL_FUNCTION(ex2)
SPECIAL_FUNCTION(lg2)
SPECIAL_FUNCTION(sin)
SPECIAL_FUNCTION(cos)
SPECIAL_FUNCTION(rcp)

#define APPLY static __device__ void apply(const u32 *a, const u32 *b, const u32 *c, u32 *d)

// Two results: a * b + c, and what rounding takes off a * b. The second is exact, so it shows a
// wrong bit in the rounded product, and in the half of the product that the first one drops.
// It also keeps the pipe busier: three instructions leave two results to fold.
#define FMA_AND_ROUNDING(type, holder)                                  \
    "{.reg ." holder " product;\n\t"                                    \
    "fma.rn." type " %0, %2, %3, %4;\n\t"                               \
    "mul.rn." type " product, %2, %3;\n\t"                              \
    "neg." type " product, product;\n\t"                                \
    "fma.rn." type " %1, %2, %3, product;}"

struct Fma64 {
    enum { A = 2, B = 2, C = 2, D = 4, TERMS = 1, FLOPS = 5 * 32 };
    APPLY {
        double sum, rounding;
        asm volatile(FMA_AND_ROUNDING("f64", "f64")
                     : "=d"(sum), "=d"(rounding)
                     : "d"(as_double(a)), "d"(as_double(b)), "d"(as_double(c)));
        split(sum, d), split(rounding, d + 2);
    }
};

struct Fma32 {
    enum { A = 2, B = 1, C = 1, D = 2 * A, TERMS = 1, FLOPS = 5 * A * 32 };
    APPLY {
#pragma unroll
        for (int i = 0; i < A; i++)
            asm volatile(FMA_AND_ROUNDING("f32", "b32")
                         : "=r"(d[2 * i]), "=r"(d[2 * i + 1])
                         : "r"(a[i]), "r"(b[0]), "r"(c[0]));
    }
};

#if __CUDA_ARCH__ >= 530
#define HAS_FP16
struct Fma16 {
    enum { A = 1, B = 1, C = 1, D = 2, TERMS = 1, FLOPS = 10 * 32 };
    APPLY {
        asm volatile(FMA_AND_ROUNDING("f16x2", "b32")
                     : "=r"(d[0]), "=r"(d[1])
                     : "r"(a[0]), "r"(b[0]), "r"(c[0]));
    }
};
#endif

// A 16 x `terms` matrix times a `terms` x 8 one, in the largest form that Ampere has.
#define MMA_16_BY_8(name, terms, instruction)                                                  \
    struct name {                                                                              \
        enum { A = 4, B = 2, C = 4, D = 4, TERMS = terms, FLOPS = 2 * 16 * 8 * terms };        \
        APPLY {                                                                                \
            asm volatile("mma.sync.aligned." instruction                                       \
                         " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"          \
                         : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                      \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),   \
                           "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));                        \
        }                                                                                      \
    };

#if __CUDA_ARCH__ >= 800
#define HAS_TENSOR_FP16
#define HAS_TENSOR_INT8
#define HAS_AMPERE_TENSORS
MMA_16_BY_8(MmaFp16, 16, "m16n8k16.row.col.f32.f16.f16.f32")
MMA_16_BY_8(MmaBf16, 16, "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA_16_BY_8(MmaTf32, 8, "m16n8k8.row.col.f32.tf32.tf32.f32")
MMA_16_BY_8(MmaInt8, 32, "m16n8k32.row.col.s32.s8.s8.s32")

#elif __CUDA_ARCH__ >= 750
#define HAS_TENSOR_FP16
#define HAS_TENSOR_INT8
struct MmaFp16 {
    enum { A = 2, B = 1, C = 4, D = 4, TERMS = 8, FLOPS = 2 * 16 * 8 * 8 };
    APPLY {
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
                     " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%8,%9,%10};"
                     : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
                     : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));
    }
};

struct MmaInt8 {
    enum { A = 1, B = 1, C = 2, D = 2, TERMS = 16, FLOPS = 2 * 8 * 8 * 16 };
    APPLY {
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%4,%5};"
                     : "=r"(d[0]), "=r"(d[1])
                     : "r"(a[0]), "r"(b[0]), "r"(c[0]), "r"(c[1]));
    }
};

#elif __CUDA_ARCH__ >= 700
#define HAS_TENSOR_FP16
// Each quarter of the warp makes a product of its own.
struct MmaFp16 {
    enum { A = 2, B = 2, C = 8, D = 8, TERMS = 4, FLOPS = 4 * 2 * 8 * 8 * 4 };
    APPLY {
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7},"
                     " {%8,%9}, {%10,%11}, {%12,%13,%14,%15,%16,%17,%18,%19};"
                     : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]), "=r"(d[4]), "=r"(d[5]),
                       "=r"(d[6]), "=r"(d[7])
                     : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]), "r"(c[0]), "r"(c[1]), "r"(c[2]),
                       "r"(c[3]), "r"(c[4]), "r"(c[5]), "r"(c[6]), "r"(c[7]));
    }
};
#endif

#if __CUDA_ARCH__ == 900
struct MmaFp64 {
    enum { A = 4, B = 2, C = 8, D = 8, TERMS = 4, FLOPS = 2 * 16 * 8 * 4 };
    APPLY {
        double r[4];
        asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
                     " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%8,%9,%10};"
                     : "=d"(r[0]), "=d"(r[1]), "=d"(r[2]), "=d"(r[3])
                     : "d"(as_double(a)), "d"(as_double(a + 2)), "d"(as_double(b)),
                       "d"(as_double(c)), "d"(as_double(c + 2)), "d"(as_double(c + 4)),
                       "d"(as_double(c + 6)));
        for (int i = 0; i < 4; i++) split(r[i], d + 2 * i);
    }
};
#elif __CUDA_ARCH__ >= 800
struct MmaFp64 {
    enum { A = 2, B = 2, C = 4, D = 4, TERMS = 4, FLOPS = 2 * 8 * 8 * 4 };
    APPLY {
        double r[2];
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%4,%5};"
                     : "=d"(r[0]), "=d"(r[1])
                     : "d"(as_double(a)), "d"(as_double(b)), "d"(as_double(c)),
                       "d"(as_double(c + 2)));
        for (int i = 0; i < 2; i++) split(r[i], d + 2 * i);
    }
};
#endif

#if __CUDA_ARCH__ == 890
#define HAS_TENSOR_FP8
MMA_16_BY_8(MmaFp8, 32, "m16n8k32.row.col.f32.e4m3.e4m3.f32")

#elif __CUDA_ARCH__ == 900
// Hopper turns an fp8 `mma` into fp16. Only `wgmma` reaches its fp8 path: four warps work
// together, and read the right operand from shared memory.
#define HAS_WARPGROUPS
enum { TILE_WORDS = 32 * 8 / 4 };

// Returns once every warp of the group has written its part of the tiles.
__device__ void publish_tiles(u32 group) {
    asm volatile("fence.proxy.async.shared::cta;\n\tbar.sync %0, 128;" : : "r"(group + 1) : "memory");
}

// In units of 16 bytes: the address, and the steps between pieces of 8 rows by 16 bytes.
__device__ u64 describe_tile(const void *tile) {
    return (__cvta_generic_to_shared(tile) & 0x3FFFF) >> 4 | 8ull << 16 | 16ull << 32;
}

__device__ void warpgroup_mma_fp8(const u32 *a, const u32 *tile, u32 *d) {
    asm volatile("wgmma.fence.sync.aligned;\n\t"
                 "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3"
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, 1, 1, 1;\n\t"
                 "wgmma.commit_group.sync.aligned;\n\t"
                 "wgmma.wait_group.sync.aligned 0;"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_tile(tile))
                 : "memory");
}

// The sum of a 64 x 16 matrix times each of several 16 x 64 tiles, which lie `apart` uint4s apart.
template <int TILES> __device__ void warpgroup_sum_fp16(const u32 *a, const uint4 *tile, int apart, u32 (&d)[32]) {
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
#define EIGHT(n) "+r"(d[n]), "+r"(d[n + 1]), "+r"(d[n + 2]), "+r"(d[n + 3]), \
                 "+r"(d[n + 4]), "+r"(d[n + 5]), "+r"(d[n + 6]), "+r"(d[n + 7])
#pragma unroll
    for (int i = 0; i < TILES; i++)
        asm volatile("{.reg .pred adds; setp.ne.u32 adds, %37, 0;\n\t"
                     "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"
                     " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,"
                     "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, adds, 1, 1, 0;}"
                     : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(describe_tile(tile) + i * apart), "r"(i));
    asm volatile("wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 0;"
                 : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) : : "memory");
}
#endif
