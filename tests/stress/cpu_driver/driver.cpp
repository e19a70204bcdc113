// A libcuda for tests: it runs the builtin engine's own kernel source on the CPU.
//
// It is compiled against NVIDIA's cuda.h, so the engine's calls meet the real signatures and
// constants. As on a card, work runs only when the host waits for it. Time is counted in
// instructions, so it is the same on any machine. It has two cards like an RTX 4090 with three SMs.

#include <cuda.h>
#include <ucontext.h>

#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "units.cu"
#include "memory.cu"

const u32 SM_IDS[] = {5, 0, 2};  // Real IDs, too, can have gaps and any order.
const int SMS = 3, SHARED_BYTES = 48 << 10, SHARED_BYTES_OPT_IN = 99 << 10;
const size_t CARD_BYTES = 160 << 20;
const double INSTRUCTION_MILLISECONDS = 0.1;

// What a test can set, through ctypes.
extern "C" {
// From the `skip`th time on, `count` results of an instruction have `bits` flipped, in one lane.
// With an `only_if_zero` mask, just those results count that have none of these bits.
struct { char instruction[16]; int sm, lane; u32 bits, only_if_zero; long skip, count; } defect;
int unused_sms;
}

Index threadIdx, blockIdx, gridDim;
uint4 *shared_words;
static u32 current_sm, instructions[32];
static double now;

u32 sm_id() { return current_sm; }
u32 cycles() { return instructions[threadIdx.x % 32]; }

u32 executed(const char *name, u32 result) {
    int lane = threadIdx.x % 32;
    instructions[lane]++;
    bool here = defect.count && lane == defect.lane && (defect.sm < 0 || defect.sm == (int)current_sm);
    if (!here || strcmp(name, defect.instruction) || result & defect.only_if_zero || defect.skip-- > 0)
        return result;
    defect.count--;
    return result ^ defect.bits;
}

static ucontext_t scheduler, lanes[32];
static std::function<void()> thread_body;
static Offer offers[2][32];
static int turns[32], finished;

const Offer *exchange(Offer own) {
    int lane = threadIdx.x % 32;
    Offer *all = offers[turns[lane]++ % 2];
    all[lane] = own;
    swapcontext(&lanes[lane], &scheduler);
    return all;
}

static void run_warp(u32 first_thread) {
    static char stacks[32][64 << 10];
    for (int lane = finished = 0; lane < 32; lane++) {
        getcontext(&lanes[lane]);
        lanes[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
        lanes[lane].uc_link = &scheduler;
        makecontext(&lanes[lane], [] { thread_body(), finished++; }, 0);
        turns[lane] = instructions[lane] = 0;
    }
    while (!finished)
        for (int lane = 0; lane < 32; lane++) {
            threadIdx.x = first_thread + lane;
            swapcontext(&scheduler, &lanes[lane]);
        }
    if (finished != 32) abort();  // The lanes of a warp must exchange values together.
}

static void run_units(decltype(test_units) kernel, Launch launch, Record *records, uint4 *scratch, u32 blocks, u32 shared_bytes) {
    if (launch.shared_rows * THREADS * sizeof(uint4) > shared_bytes) abort();
    u32 longest = 0;
    thread_body = [&] { kernel(launch, records, scratch); };
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        // What an earlier kernel left in shared memory differs from SM to SM.
        std::vector<uint4> shared(shared_bytes / sizeof(uint4), uint4{blockIdx.x, 1, 2, 3});
        shared_words = shared.data();
        current_sm = SM_IDS[(blockIdx.x + launch.seed % SMS) % (SMS - unused_sms)];
        for (u32 thread = 0; thread < THREADS; thread += 32) {
            run_warp(thread);
            longest = std::max(longest, instructions[0]);
        }
    }
    now += longest * INSTRUCTION_MILLISECONDS;
}

static void run_memory(Pass pass, ulonglong2 *pairs, MemoryFaults *faults, u32 blocks) {
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < MEMORY_THREADS; threadIdx.x++) test_memory(pass, pairs, faults);
    now += blocks * 0.01;
}

struct CUctx_st { size_t used; std::set<CUcontext> peers; };
struct CUstream_st { CUcontext context; std::deque<std::function<void()>> work; };
struct CUevent_st { CUcontext context; CUstream stream; bool reached; double time; };
struct CUfunc_st { CUcontext context; std::string name; int shared_bytes; };
static CUctx_st contexts[2];
static CUcontext current;
static std::map<CUdeviceptr, size_t> allocations;

// CPU_DRIVER_FAILS=cuInit:100 makes that call return that status.
static CUresult failure(const char *call) {
    const char *text = getenv("CPU_DRIVER_FAILS");
    size_t length = strlen(call);
    return CUresult(text && !strncmp(text, call, length) && text[length] == ':' ? atoi(text + length + 1) : 0);
}
#define ENTER if (CUresult status = failure(__func__)) return status;
#define REQUIRE(condition, status) if (!(condition)) return CUDA_ERROR_##status;
#define DONE return CUDA_SUCCESS;

CUresult cuInit(unsigned) { ENTER DONE }
CUresult cuGetErrorString(CUresult, const char **text) { *text = "as the test asked"; DONE }
CUresult cuDriverGetVersion(int *version) { *version = 12040; DONE }
CUresult cuDeviceGet(CUdevice *device, int index) { REQUIRE(index < 2, INVALID_DEVICE) *device = index; DONE }
CUresult cuDeviceGetName(char *name, int size, CUdevice) { strncpy(name, "CPU", size); DONE }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice one, CUdevice other) { *can = one != other; DONE }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { ENTER *context = &contexts[device]; DONE }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; DONE }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, INVALID_VALUE)
    *stream = new CUstream_st{current};
    DONE
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 8; DONE
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 9; DONE
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = SMS; DONE
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = 0; DONE
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: *value = SHARED_BYTES; DONE
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = SHARED_BYTES_OPT_IN; DONE
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuCtxEnablePeerAccess(CUcontext other, unsigned) {
    REQUIRE(other != current, INVALID_DEVICE)
    REQUIRE(current->peers.insert(other).second, PEER_ACCESS_ALREADY_ENABLED)
    DONE
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
    REQUIRE(current, INVALID_CONTEXT)
    REQUIRE(count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER && options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, INVALID_VALUE)
    strncpy((char *)values[0], "the compiler's\nlog", (size_t)values[1]);
    ENTER
    REQUIRE(strstr((const char *)image, ".target sm_89\n"), INVALID_PTX)
    *module = (CUmodule)strdup((const char *)image);
    DONE
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    REQUIRE(strstr((const char *)module, (std::string(".entry ") + name + "(").c_str()), NOT_FOUND)
    *function = new CUfunc_st{current, name, SHARED_BYTES};
    DONE
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, INVALID_VALUE)
    *value = 4096;
    DONE
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value + 4096 <= SHARED_BYTES_OPT_IN, INVALID_VALUE)
    function->shared_bytes = value;
    DONE
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                        unsigned shared_bytes, CUstream stream, void **arguments, void **) {
    ENTER
    REQUIRE(function->context == current && stream->context == current, INVALID_HANDLE)
    bool units = function->name != "test_memory";
    auto kernel = function->name == "test_fp16" ? test_fp16 : test_units;
    REQUIRE(blocks && threads == (units ? (int)THREADS : MEMORY_THREADS) && (int)shared_bytes <= function->shared_bytes, INVALID_VALUE)
    if (units)
        stream->work.push_back(std::bind(run_units, kernel, *(Launch *)arguments[0], *(Record **)arguments[1], *(uint4 **)arguments[2], blocks, shared_bytes));
    else
        stream->work.push_back(std::bind(run_memory, *(Pass *)arguments[0], *(ulonglong2 **)arguments[1], *(MemoryFaults **)arguments[2], blocks));
    DONE
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    REQUIRE(flags == CU_EVENT_DEFAULT || flags == CU_EVENT_BLOCKING_SYNC, INVALID_VALUE)
    *event = new CUevent_st{current};
    DONE
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    REQUIRE(event->context == stream->context, INVALID_HANDLE)
    event->stream = stream, event->reached = false;
    stream->work.push_back([=] { event->reached = true, event->time = now; });
    DONE
}

CUresult cuEventSynchronize(CUevent event) {
    ENTER
    for (auto &work = event->stream->work; !event->reached; work.pop_front()) work.front()();
    DONE
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    REQUIRE(start->reached && end->reached, NOT_READY)
    *milliseconds = end->time - start->time;
    DONE
}

CUresult cuMemGetInfo(size_t *free, size_t *total) { *total = CARD_BYTES, *free = CARD_BYTES - current->used; DONE }
CUresult cuMemAllocHost(void **address, size_t size) { *address = malloc(size); DONE }

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    REQUIRE(size, INVALID_VALUE)
    REQUIRE(current->used + size <= CARD_BYTES, OUT_OF_MEMORY)
    *address = (CUdeviceptr)memset(malloc(size), 0xA5, size);
    current->used += allocations[*address] = size;
    DONE
}

// The memory is not handed back, since queued work may still write to it.
CUresult cuMemFree(CUdeviceptr address) {
    REQUIRE(allocations.count(address), INVALID_VALUE)
    current->used -= allocations.extract(address).mapped();
    DONE
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
    stream->work.push_back([=] { memset((void *)address, value, size); });
    DONE
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
    stream->work.push_back([=] { memcpy((void *)target, (void *)source, size), now += size * 1e-6; });
    DONE
}
