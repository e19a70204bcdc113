// Stands in for the kernels' instructions.cuh and CUDA's built-in functions, on the CPU.
// The lanes of a warp are coroutines, which take turns wherever they exchange values.

#include <algorithm>
#include <cmath>
#include <cstring>

typedef unsigned int u32;
typedef unsigned long long u64;
using std::min;

#define __device__
#define __global__
#define __launch_bounds__(...)

struct uint4 { u32 x, y, z, w; };
struct ulonglong2 { u64 x, y; };
struct Index { u32 x; };
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline ulonglong2 make_ulonglong2(u64 x, u64 y) { return {x, y}; }

// From driver.cpp.
struct Offer { u32 words[6]; };
extern Index threadIdx, blockIdx, gridDim;
extern uint4 *shared_words;
u32 sm_id(), cycles();
const Offer *exchange(Offer own);       // Returns what each lane of the warp offered.
u32 executed(const char *name, u32 result);  // Counts the instruction. A defect may change it.

template <class To, class From> To bits_as(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

inline u32 __umulhi(u32 a, u32 b) { return executed("mul.hi", (u64)a * b >> 32); }
inline u32 __funnelshift_l(u32 low, u32 high, u32 by) { return ((u64)high << 32 | low) << by % 32 >> 32; }
inline u32 __shfl_sync(u32, u32 value, u32 lane) { return executed("shfl", exchange({value})[lane].words[0]); }
inline u32 __shfl_xor_sync(u32, u32 value, u32 mask) { return exchange({value})[threadIdx.x % 32 ^ mask].words[0]; }

template <class T> T atomicExch(T *cell, T value) { std::swap(*cell, value); return value; }
template <class T> T atomicAdd(T *cell, T value) { return atomicExch(cell, *cell + value); }
inline u32 atomicXor(u32 *cell, u32 value) { return executed("atom", atomicExch(cell, *cell ^ value)); }
inline u32 atomicCAS(u32 *cell, u32 old, u32 value) { return atomicExch(cell, *cell == old ? value : *cell); }

inline uint4 loaded(const char *name, uint4 v) { return {executed(name, v.x), v.y, v.z, v.w}; }
inline uint4 load_shared(u32 index) { return loaded("ld.shared", shared_words[index]); }
inline void store_shared(u32 index, uint4 v) { shared_words[index] = v; }
inline uint4 load_l2(const uint4 *address) { return loaded("ld.global", *address); }
inline void store_l2(uint4 *address, uint4 v) { *address = v; }

#define SPECIAL_FUNCTION(name, formula)                       \
    inline u32 name##_approx(u32 bits) {                      \
        float x = bits_as<float>(bits);                       \
        return executed(#name, bits_as<u32, float>(formula)); \
    }
SPECIAL_FUNCTION(rsqrt, 1 / sqrtf(x))
SPECIAL_FUNCTION(ex2, exp2f(x))
SPECIAL_FUNCTION(lg2, log2f(x))
SPECIAL_FUNCTION(sin, sinf(x))
SPECIAL_FUNCTION(cos, cosf(x))
SPECIAL_FUNCTION(rcp, 1 / x)

#define APPLY static void apply(const u32 *a, const u32 *b, const u32 *c, u32 *d)

template <class T> T element(const u32 *words, int index) {
    T value;
    memcpy(&value, (const char *)words + index * sizeof value, sizeof value);
    return value;
}

// The sum and the product's rounding error. A long double holds a half's product and sum exactly.
inline _Float16 fma(_Float16 a, _Float16 b, _Float16 c) { return (long double)a * b + c; }
template <class T> void fma_and_rounding(T a, T b, T c, void *sum, void *rounding) {
    using std::fma, ::fma;
    T results[] = {fma(a, b, c), fma(a, b, (T)-fma(a, b, (T)-0.0))};
    memcpy(sum, results, sizeof a), memcpy(rounding, results + 1, sizeof a);
}

struct Fma64 {
    enum { A = 2, B = 2, C = 2, D = 4, TERMS = 1, FLOPS = 5 * 32 };
    APPLY {
        fma_and_rounding(element<double>(a, 0), element<double>(b, 0), element<double>(c, 0), d, d + 2);
        d[0] = executed("fma.f64", d[0]);
    }
};

struct Fma32 {
    enum { A = 2, B = 1, C = 1, D = 2 * A, TERMS = 1, FLOPS = 5 * A * 32 };
    APPLY {
        for (int i = 0; i < A; i++)
            fma_and_rounding(element<float>(a, i), element<float>(b, 0), element<float>(c, 0), d + 2 * i, d + 2 * i + 1);
        d[0] = executed("fma.f32", d[0]);
    }
};

#define HAS_FP16
struct Fma16 {
    enum { A = 1, B = 1, C = 1, D = 2, TERMS = 1, FLOPS = 10 * 32 };
    APPLY {
        for (int i = 0; i < 2; i++)
            fma_and_rounding(element<_Float16>(a, i), element<_Float16>(b, i), element<_Float16>(c, i),
                             (char *)d + 2 * i, (char *)(d + 1) + 2 * i);
        d[0] = executed("fma.f16", d[0]);
    }
};

inline double fp16(const u32 *words, int i) { return element<_Float16>(words, i); }
inline double bf16(const u32 *words, int i) { return bits_as<float>((u32)element<unsigned short>(words, i) << 16); }
inline double tf32(const u32 *words, int i) { return bits_as<float>(words[i] & ~0x1FFFu); }
inline double int8(const u32 *words, int i) { return element<signed char>(words, i); }
inline double e4m3(const u32 *words, int i) {
    int bits = element<unsigned char>(words, i), exponent = bits >> 3 & 15;
    double size = ((bits & 7) + (exponent ? 8 : 0)) * (double)(1 << std::max(exponent, 1)) / 1024;
    return (bits & 127) == 127 ? NAN : bits & 128 ? -size : size;
}

// As PTX lays them out: four lanes hold a row of the left matrix, and a column of the right one.
template <int DEPTH, double (*read)(const u32 *, int), class Sum> struct Mma16By8 {
    enum { A = 4, B = 2, C = 4, D = 4, TERMS = DEPTH, FLOPS = 2 * 16 * 8 * DEPTH };
    APPLY {
        const Offer *warp = exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
        int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
        for (int i = 0; i < 4; i++) {
            double sum = element<Sum>(c, i);
            for (int part = 0; part < 4; part++)
                for (int half = 0; half < 2; half++)
                    for (int k = 0; k < DEPTH / 8; k++)
                        sum += read(warp[4 * row + part].words + i / 2 + 2 * half, k) *
                               read(warp[4 * (column + i % 2) + part].words + 4 + half, k);
            d[i] = std::is_integral_v<Sum> ? (u32)(long long)sum : bits_as<u32, float>(sum);
        }
        d[0] = executed("mma", d[0]);
    }
};

#define HAS_TENSOR_FP16
#define HAS_TENSOR_INT8
#define HAS_AMPERE_TENSORS
#define HAS_TENSOR_FP8
using MmaFp16 = Mma16By8<16, fp16, float>;
using MmaBf16 = Mma16By8<16, bf16, float>;
using MmaTf32 = Mma16By8<8, tf32, float>;
using MmaInt8 = Mma16By8<32, int8, int>;
using MmaFp8 = Mma16By8<32, e4m3, float>;

struct MmaFp64 {
    enum { A = 2, B = 2, C = 4, D = 4, TERMS = 4, FLOPS = 2 * 8 * 8 * 4 };
    APPLY {
        const Offer *warp = exchange({a[0], a[1], b[0], b[1]});
        int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
        for (int i = 0; i < 2; i++) {
            double sum = element<double>(c, i);
            for (int k = 0; k < 4; k++)
                sum = fma(element<double>(warp[4 * row + k].words, 0),
                          element<double>(warp[4 * (column + i) + k].words, 1), sum);
            memcpy(d + 2 * i, &sum, sizeof sum);
        }
        d[0] = executed("mma", d[0]);
    }
};
