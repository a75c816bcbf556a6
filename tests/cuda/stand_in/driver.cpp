// A stand-in for libcuda, built against NVIDIA's cuda.h, that runs kernels on the emulated GPU.
//
// It ends the process at the first call that breaks a rule of the driver API. Work on a stream runs
// as late as it may, when the host waits for it, so a missing wait gives wrong results every time.
//
//   STAND_IN_GPUS       capability:multiprocessors:MiB for each GPU, separated by commas
//   STAND_IN_DRIVER     the version, such as 13000
//   STAND_IN_BAD_PEERS  if set, copies between GPUs lose data
//   STAND_IN_EXCLUSIVE  if set, only one process can open the GPUs, as in the exclusive compute mode
//   STAND_IN_FOLDER     calls are appended to the file `trace` there, if it exists at the start;
//                       GPU N fails once `fault-N` exists, or in its next copy once `fault-in-copy-N` does;
//                       it does no work while `hang-N` exists; it has no DMA-BUF while `no-dma-buf-N` exists,
//                       and refuses to export one while `export-fails-N` does
#include "driver.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>

struct Mark {
  CUstream stream;
  bool is_reached = false;
  double time = 0;
};

struct CUevent_st {
  bool is_timed;
  std::shared_ptr<Mark> mark;
};

std::mutex lock;
thread_local CUcontext current;

namespace {

std::deque<CUctx_st> gpus;
std::set<CUstream> streams;
std::map<const char*, size_t> pinned;
bool is_initialised;
int trace = -1;

std::string setting(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

std::string in_folder(const std::string& name) { return setting("STAND_IN_FOLDER", "") + "/" + name; }

bool is_marked(const char* state, CUcontext context) {
  return access(in_folder(state + std::to_string(context->device)).c_str(), F_OK) == 0;
}

// Whether a GPU fails in the middle of a copy from it.
bool breaks_now(CUcontext context) {
  if (is_marked("fault-in-copy-", context)) context->fault = CUDA_ERROR_ECC_UNCORRECTABLE;
  return context->fault;
}

// Notices a GPU's fault, and returns whether it hangs.
bool hangs(CUcontext context) {
  if (is_marked("fault-", context)) context->fault = CUDA_ERROR_ECC_UNCORRECTABLE;
  return !context->fault && is_marked("hang-", context);
}

// Lets other threads call the driver for a moment.
void give_way() {
  lock.unlock();
  usleep(100);
  lock.lock();
}

// Does a stream's next work, unless that waits for a peer, or is a collective which some rank has not reached.
bool advance(CUstream stream) {
  CUcontext context = stream->context;
  const Work& work = stream->work.front();
  const auto start = std::chrono::steady_clock::now();
  if (!context->fault && work.collective && !work.collective->try_to_finish()) return false;
  if (!context->fault && work.awaited && !work.awaited()) return false;
  if (!context->fault && work.run) work.run();
  context->clock += std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  stream->work.pop_front();
  return true;
}

template <typename Test>
bool has_collective(CUstream stream, Test is_wanted) {
  return std::any_of(stream->work.begin(), stream->work.end(), [&](const Work& work) {
    return work.collective && is_wanted(work.collective->group());
  });
}

// Runs the other ranks' streams up to a collective and no further, where they have it.
void bring_peers_to(const Collective& collective) {
  for (CUstream peer : streams) {
    auto is_awaited = [&] { return collective.waits_for(peer->context->device); };
    if (!is_awaited() || !has_collective(peer, [&](const void* group) { return group == collective.group(); })) continue;
    if (hangs(peer->context)) continue;
    while (!peer->work.empty() && is_awaited() && advance(peer)) {}
  }
}

// Runs a stream's work up to a mark, or all of it.
CUresult drain(CUstream stream, const Mark* mark = nullptr) {
  REQUIRE(!stream->capture, "nothing waits for a stream that is being captured");
  while (hangs(stream->context)) give_way();
  while (!stream->work.empty() && !(mark && mark->is_reached)) {
    if (advance(stream)) continue;
    REQUIRE(!stream->work.front().awaited, "nothing blocks on work that needs a peer");
    bring_peers_to(*stream->work.front().collective);
    if (!advance(stream)) give_way();
  }
  return stream->context->fault;
}

// Runs a stream's work up to a mark, as far as it can without waiting.
CUresult query(CUstream stream, const Mark& mark) {
  while (!mark.is_reached && !hangs(stream->context) && advance(stream)) {}
  return mark.is_reached ? stream->context->fault : CUDA_ERROR_NOT_READY;
}

bool is_pinned(const void* start, size_t bytes) {
  auto after = pinned.upper_bound((const char*)start);
  return after != pinned.begin() && (const char*)start + bytes <= std::prev(after)->first + std::prev(after)->second;
}

// One end of a copy: a device's memory, or with no context, the host's.
struct End {
  const void* at;
  CUcontext context;
  bool holds(size_t bytes) const { return context ? is_global(context->device, at, bytes) : is_pinned(at, bytes); }
};

CUresult copy(End to, End from, size_t bytes, CUstream stream) {
  auto check = [=] { REQUIRE(to.holds(bytes) && from.holds(bytes), "both ends are device or page-locked memory until it is done"); };
  check();
  const bool is_peer = to.context && from.context && to.context != from.context;
  return enqueue(stream, [=] {
    check();
    // The worst that a sender's fault can do is to lose data without a word.
    const bool loses = is_peer && (getenv("STAND_IN_BAD_PEERS") || breaks_now(from.context));
    memcpy((void*)to.at, from.at, loses ? bytes / 2 : bytes);
  });
}

// Runs at exit, before the libraries' tables are destroyed under any thread that still uses a context.
void require_closed() {
  LOCKED;
  for (const CUctx_st& gpu : gpus) require(gpu.retained == 0, "exit", "every context has been released");
}

}  // namespace

void require(bool holds, const char* call, const char* rule) {
  if (holds) return;
  fprintf(stderr, "stand-in: %s breaks a rule: %s\n", call, rule);
  abort();
}

void note(const char* call) {
  require(is_initialised, call, "cuInit comes first");
  require(current && current->retained, call, "a live context is current on the calling thread");
  if (trace >= 0) dprintf(trace, "%s %d\n", call, current->device);
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  OWNED(stream);
  REQUIRE(!stream->capture, "only kernels and collectives are captured");
  stream->work.push_back({std::move(work), nullptr});
  return CUDA_SUCCESS;
}

void enqueue_collective(CUstream stream, std::shared_ptr<Collective> collective) {
  OWNED(stream);
  auto is_other = [&](const void* group) { return group && group != collective->group(); };
  for (CUstream other : streams) {
    REQUIRE(other == stream || other->context != current || !has_collective(other, is_other),
            "a GPU never has collectives of two groups, which could wait for each other");
  }
  stream->work.push_back({nullptr, std::move(collective)});
}

// For the stand-in for cuBLASLt.
void run_on_stream(void* stream, std::function<void()> work) {
  ENTER_ALWAYS;
  enqueue((CUstream)stream, std::move(work));
}

// ---- Devices and contexts

CUresult cuDriverGetVersion(int* version) {
  *version = std::stoi(setting("STAND_IN_DRIVER", "13000"));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ECC_UNCORRECTABLE ? "uncorrectable ECC error" : "an error of the stand-in";
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
  LOCKED;
  REQUIRE(flags == 0, "flags are zero");
  if (!is_initialised) {
    const std::string all = setting("STAND_IN_GPUS", "");
    CUctx_st gpu;
    int read;
    for (const char* at = all.c_str(); sscanf(at, "%d:%d:%zu%n", &gpu.capability, &gpu.multiprocessors, &gpu.memory, &read) == 3;) {
      gpu.device = gpus.size();
      gpu.memory <<= 20;
      gpus.push_back(gpu);
      at += read + (at[read] == ',');
    }
    trace = open(in_folder("trace").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    atexit(require_closed);
  }
  is_initialised = true;
  return gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return *count = gpus.size(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = gpus.at(ordinal).device, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int len, CUdevice) { return snprintf(name, len, "Stand-in"), CUDA_SUCCESS; }
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) { return memset(uuid, 0xf0 + device, sizeof *uuid), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) { return *bytes = gpus.at(device).memory, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const CUctx_st& gpu = gpus.at(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = gpu.capability / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = gpu.capability % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = gpu.multiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = gpu.shared_limit(); break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: *value = device; break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = !is_marked("no-dma-buf-", &gpus.at(device)); break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  LOCKED;
  if (getenv("STAND_IN_EXCLUSIVE")) {
    static const int owner = open(in_folder("owner").c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
    if (lockf(owner, F_TLOCK, 0) != 0) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  }
  (*context = &gpus.at(device))->retained++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  LOCKED;
  CUctx_st& gpu = gpus.at(device);
  REQUIRE(gpu.retained-- > 0, "it was retained");
  REQUIRE(gpu.retained > 0 || gpu.objects.empty(), "nothing of the context is left");
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  // Pairs of neighbours, as bridges join them.
  return *can = device != peer && device / 2 == peer / 2, CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  ENTER;
  REQUIRE(flags == 0 && peer != current && peer->device / 2 == current->device / 2, "the peer is accessible");
  return CUDA_SUCCESS;
}

// ---- Memory

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER;
  *free = (*total = current->memory) - current->used;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER;
  REQUIRE(bytes > 0, "the size is not zero");
  if (bytes > current->memory - current->used) return CUDA_ERROR_OUT_OF_MEMORY;
  current->used += bytes;
  return adopt((void**)address, allocate_global(current->device, bytes));
}

// The real one may wait for the device, but need not, so work that still uses the memory faults.
CUresult cuMemFree(CUdeviceptr address) {
  ENTER_ALWAYS;
  OWNED((void*)address);
  current->objects.erase((void*)address);
  current->used -= free_global(current->device, (void*)address);
  return current->fault;
}

CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr start, size_t bytes, CUmemRangeHandleType type,
                                       unsigned long long flags) {
  ENTER;
  const size_t page = getpagesize();
  REQUIRE(!is_marked("no-dma-buf-", current), "the GPU says that it supports DMA-BUF");
  REQUIRE(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0, "it asks for a plain DMA-BUF");
  REQUIRE(start % page == 0 && bytes % page == 0 && bytes > 0, "the range is of whole host pages");
  REQUIRE(is_global(current->device, (void*)start, bytes - page + 1), "each of the pages has some of one allocation");
  if (is_marked("export-fails-", current)) return CUDA_ERROR_NOT_SUPPORTED;
  const DmaBuf buffer{(char*)start, bytes};
  const int fd = *(int*)handle = memfd_create("dma-buf", MFD_CLOEXEC);
  return write(fd, &buffer, sizeof buffer) == sizeof buffer ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}

CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) {
  ENTER;
  adopt(start, malloc(bytes));
  pinned[(char*)*start] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* start) {
  ENTER_ALWAYS;
  OWNED(start);
  current->objects.erase(start);
  pinned.erase((char*)start);
  free(start);
  return current->fault;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  ENTER;
  return enqueue(stream, [=] {
    require(is_global(stream->context->device, (void*)to, bytes), "cuMemsetD8Async", "it fills device memory");
    memset((void*)to, byte, bytes);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER;
  return copy({(void*)to, current}, {from, nullptr}, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER;
  return copy({to, nullptr}, {(void*)from, current}, bytes, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER;
  return copy({(void*)to, current}, {(void*)from, current}, bytes, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context,
                           size_t bytes, CUstream stream) {
  ENTER;
  return copy({(void*)to, to_context}, {(void*)from, from_context}, bytes, stream);
}

// ---- Streams and events

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int) {
  ENTER;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, "a stream does not wait for the default one");
  return adopt(stream, *streams.insert(new CUstream_st{current, {}, nullptr}).first);
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_ALWAYS;
  OWNED(stream);
  return drain(stream);
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER_ALWAYS;
  REQUIRE(stream->work.empty(), "its work is done");
  streams.erase(stream);
  return destroy(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER;
  return adopt(event, new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING), nullptr});
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER;
  OWNED(event);
  const auto mark = event->mark = std::make_shared<Mark>(Mark{stream});
  return enqueue(stream, [=] { *mark = {nullptr, true, stream->context->clock}; });
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER;
  OWNED(event);
  REQUIRE(event->mark != nullptr, "the event has been recorded");
  const auto mark = event->mark;
  return mark->is_reached ? CUDA_SUCCESS : drain(mark->stream, mark.get());
}

// It is polled, and so not traced.
CUresult cuEventQuery(CUevent event) {
  LOCKED;
  OWNED(event);
  REQUIRE(event->mark != nullptr, "the event has been recorded");
  const auto mark = event->mark;
  return mark->is_reached ? current->fault : query(mark->stream, *mark);
}

// Under its first version's name, which is the one that all drivers have.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  ENTER;
  for (CUevent event : {start, end}) {
    OWNED(event);
    REQUIRE(event->is_timed && event->mark && event->mark->is_reached, "both are timed, and were reached");
  }
  return *milliseconds = end->mark->time - start->mark->time, CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER_ALWAYS;
  return destroy(event);
}
