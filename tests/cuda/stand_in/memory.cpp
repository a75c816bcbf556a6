// Global and shared memory, with every access checked.
//
// Kernels are built with the compiler's thread and alignment sanitizers, which call a hook before
// each access. The hooks are these, not the sanitizers' own. They find accesses out of bounds, and
// any two that nothing orders, whichever thread happened to run first.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <vector>

#include "machine.h"

namespace {

// Barriers passed, and blocks begun, since the process started.
uint64_t epoch = 1, block_epoch;
uint32_t block_serial, launch_serial;
Launch launch;
bool is_running;

void* reserve(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// ---- Shared memory

// Stand in place of a thread. TMA plus an agent's number is a copy that this mbarrier counted.
constexpr uint32_t SEVERAL = 0xffff, ATOMICS = 0xfffe, TMA = 0xf000;
constexpr uint64_t IN_FLIGHT = ~0ull;

// The latest accesses to four bytes. `written` and `read` are epochs.
struct SharedWord {
  uint64_t written, read;
  uint32_t writer, reader;
  // How many proxy fences its writer had passed.
  uint64_t proxy_fences;
  uint64_t write_time;
  // Those that have read it since it was written, in that epoch.
  uint32_t reading_warps;
};

alignas(1024) char shared[256 << 10];
SharedWord shared_words[sizeof shared / 4];
uint64_t read_times[MAX_WARPS][sizeof shared / 4];

// A copy lands as late as it may: when its thread waits for it.
struct Copy {
  char* to;
  const void* from;
  unsigned bytes, group;
};

struct Thread {
  std::vector<Copy> copies;
  unsigned groups;
  bool has_unfenced_write;
  bool has_awaited_prerequisite;
  uint64_t fenced, proxy_fences;
} threads[1024];

bool is_shared(const void* at) { return (size_t)((const char*)at - shared) < sizeof shared; }

bool is_copy(uint32_t writer) { return writer >= TMA && writer < ATOMICS; }

bool follows_write(const SharedWord& word) {
  if (word.writer == ATOMICS) return false;
  return own_clock().times[is_copy(word.writer) ? word.writer - TMA : word.writer / 32] >= word.write_time;
}

bool follows_reads(const SharedWord& word) {
  for (unsigned warp = 0; warp < MAX_WARPS; warp++) {
    const bool has_read = word.reading_warps >> warp & 1;
    if (has_read && own_clock().times[warp] < read_times[warp][&word - shared_words]) return false;
  }
  return true;
}

void access_shared(const void* at, size_t bytes, uint32_t who, bool writes, uint64_t when) {
  const size_t offset = (const char*)at - shared;
  if (!is_shared(at) || offset + bytes > launch.shared_bytes) fault("shared memory out of bounds");
  for (SharedWord* word = shared_words + offset / 4; word < shared_words + (offset + bytes + 3) / 4; word++) {
    if (word->written == IN_FLIGHT) fault("a race with a copy that is still in flight");
    if (word->written == epoch && word->writer != who && !follows_write(*word)) fault("a race after a write to shared memory");
    if ((!writes || who == ATOMICS) && word->written < block_epoch) fault("a read of unwritten shared memory");
    if (writes) {
      if (word->read == epoch && word->reader != who && !follows_reads(*word)) fault("a race after a read of shared memory");
      *word = {when, 0, who, 0, threads[place.thread].proxy_fences, now, 0};
    } else {
      if (word->read != epoch) word->reading_warps = 0;
      word->reader = word->read == epoch && word->reader != who ? SEVERAL : who;
      word->read = epoch;
      word->reading_warps |= 1u << place.thread / 32;
      read_times[place.thread / 32][word - shared_words] = now;
    }
  }
}

// ---- Global memory

// Who last wrote two bytes.
struct Writer {
  uint32_t block;
  uint16_t thread, epoch;
};

struct Allocation {
  char* start;
  size_t bytes;
  int device;
  Writer* writers;
  uint32_t last_writing_block;

  bool holds(const void* at, size_t len) const {
    const size_t offset = (const char*)at - start;
    return offset < bytes && len <= bytes - offset;
  }
};

// So that an index that is a little off does not land in another allocation.
constexpr size_t GAP = 16 << 20;
std::map<const char*, Allocation> allocations;
Allocation* recent[2];

// For each block of the launch: whether it has fenced all its writes, then passed a barrier, then
// used an atomic. Only then may a block that has used an atomic itself read them.
std::vector<bool> has_published;
bool has_used_atomic;
bool has_any_awaited_prerequisite;

Allocation* find(int device, const void* at, size_t bytes) {
  auto after = allocations.upper_bound((const char*)at);
  if (after == allocations.begin()) return nullptr;
  Allocation& found = std::prev(after)->second;
  return found.device == device && found.holds(at, bytes) ? &found : nullptr;
}

void access_global(const void* at, size_t bytes, bool writes) {
  if (!recent[0] || !recent[0]->holds(at, bytes)) {
    std::swap(recent[0], recent[1]);
    if (!recent[0] || !recent[0]->holds(at, bytes)) recent[0] = find(launch.device, at, bytes);
    if (!recent[0]) fault("global memory out of bounds");
  }
  Allocation& allocation = *recent[0];
  const bool is_early = launch.starts_early && !threads[place.thread].has_awaited_prerequisite;
  if (is_early && (writes || allocation.last_writing_block > 0)) fault("a race with the kernel before");
  if (!writes && allocation.last_writing_block <= launch_serial) return;
  const size_t offset = (const char*)at - allocation.start;
  for (Writer* last = allocation.writers + offset / 2; last < allocation.writers + (offset + bytes + 1) / 2; last++) {
    if (last->block == block_serial) {
      if (last->thread != place.thread && last->epoch == (uint16_t)epoch) fault("a race on global memory");
    } else if (last->block > launch_serial) {
      const bool is_ordered = has_used_atomic && has_published[last->block - launch_serial - 1];
      if (!is_ordered) fault("a race between blocks");
    }
    if (writes) *last = {block_serial, (uint16_t)place.thread, (uint16_t)epoch};
  }
  if (writes) {
    allocation.last_writing_block = block_serial;
    threads[place.thread].has_unfenced_write = true;
    // The atomic came too early for this write.
    has_published[block_serial - launch_serial - 1] = false;
  }
}

void access(const void* at, size_t bytes, bool writes) {
  if (is_on_own_stack(at)) return;
  if (is_shared(at)) return access_shared(at, bytes, place.thread, writes, epoch);
  access_global(at, bytes, writes);
}

}  // namespace

void* allocate_global(int device, size_t bytes) {
  char* start = (char*)reserve(bytes + GAP);
  // New memory holds anything. Here that is NaN, except where filling it would take too long.
  if (bytes <= 16 << 20) memset(start, 0xff, bytes);
  allocations[start] = {start, bytes, device, (Writer*)reserve((bytes / 2 + 1) * sizeof(Writer)), 0};
  return start;
}

size_t free_global(int device, void* start) {
  const Allocation* found = find(device, start, 1);
  if (!found || found->start != start) return 0;
  const size_t bytes = found->bytes;
  munmap(start, bytes + GAP);
  munmap(found->writers, (bytes / 2 + 1) * sizeof(Writer));
  allocations.erase((char*)start);
  return bytes;
}

bool is_global(int device, const void* start, size_t bytes) { return find(device, start, bytes); }

void begin_launch(const Launch& next) {
  // A kernel that faulted may have left copies in flight.
  if (is_running) {
    memset(shared_words, 0, sizeof shared_words);
    for (Thread& thread : threads) thread.copies.clear();
  }
  is_running = true;
  has_any_awaited_prerequisite = false;
  launch = next;
  launch_serial = block_serial;
  has_published.assign(next.blocks, false);
  recent[0] = recent[1] = nullptr;
}

void end_launch() {
  // The next kernel waits for this one alone.
  if (launch.starts_early && !has_any_awaited_prerequisite) fault("a race between the kernels before and after");
  is_running = false;
}

void begin_block() {
  block_serial++;
  block_epoch = ++epoch;
  has_used_atomic = false;
  for (unsigned i = 0; i < place.threads; i++) threads[i].has_unfenced_write = threads[i].has_awaited_prerequisite = false;
}

void pass_barrier() { epoch++; }

void read_for_warp(const void* row) {
  if ((uintptr_t)row % 16) fault("a misaligned ldmatrix");
  access_shared(row, 16, SEVERAL, false, epoch);
}

void read_for_wgmma(const void* at, size_t bytes) {
  access_shared(at, bytes, SEVERAL, false, epoch);
  const SharedWord* words = shared_words + ((const char*)at - shared) / 4;
  for (const SharedWord* word = words; word < words + bytes / 4; word++) {
    const bool is_visible = is_copy(word->writer) || threads[word->writer].proxy_fences > word->proxy_fences;
    if (!is_visible) fault("a race for want of a proxy fence");
  }
}

void access_mbarrier(const void* at, bool initialises) {
  if ((uintptr_t)at % 8) fault("a misaligned mbarrier");
  if (initialises) return access_shared(at, 8, place.thread, true, epoch);
  read_for_wgmma(at, 8);
}

void read_for_tma(const void* at, size_t bytes) { access_global(at, bytes, false); }

void begin_tma_write(void* at, size_t bytes) { access_shared(at, bytes, TMA, true, IN_FLIGHT); }

void end_tma_write(void* at, size_t bytes, unsigned agent) {
  for (size_t i = 0; i < bytes / 4; i++) shared_words[((char*)at - shared) / 4 + i] = {epoch, 0, TMA + agent, 0, 0, now, 0};
}

void* gpu_shared_memory() { return shared; }

void gpu_await_prerequisite() { has_any_awaited_prerequisite = threads[place.thread].has_awaited_prerequisite = true; }

void gpu_fence_async_proxy() { threads[place.thread].proxy_fences++; }

void gpu_copy_async(void* to, const void* from, unsigned bytes, bool copies) {
  if (((uintptr_t)to | (uintptr_t)from) % bytes) fault("a misaligned copy");
  if (copies) access_global(from, bytes, false);
  access_shared(to, bytes, place.thread, true, IN_FLIGHT);
  Thread& thread = threads[place.thread];
  thread.copies.push_back({(char*)to, copies ? from : nullptr, bytes, thread.groups});
}

void gpu_prefetch(const void* from, unsigned bytes) {
  if (((uintptr_t)from | bytes) % 16) fault("a misaligned prefetch");
  if (!is_global(launch.device, from, bytes)) fault("global memory out of bounds");
}

void gpu_commit_copies() { threads[place.thread].groups++; }

void gpu_await_copies(int pending) {
  Thread& thread = threads[place.thread];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && thread.groups - copy->group > (unsigned)pending; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, copy->bytes) : memset(copy->to, 0, copy->bytes);
    for (unsigned i = 0; i < copy->bytes / 4; i++) {
      SharedWord& word = shared_words[(copy->to - shared) / 4 + i];
      word.written = epoch;
      word.write_time = now;
      word.proxy_fences = thread.proxy_fences;
    }
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void gpu_fence() {
  Thread& thread = threads[place.thread];
  if (thread.has_unfenced_write) thread.fenced = epoch;
  thread.has_unfenced_write = false;
}

unsigned gpu_atomic(unsigned* at, unsigned addend, unsigned limit) {
  if (is_shared(at)) {
    access_shared(at, 4, ATOMICS, true, epoch);
  } else {
    if (!is_global(launch.device, at, 4)) fault("global memory out of bounds");
    bool is_ordered = true;
    for (unsigned i = 0; i < place.threads; i++) {
      const bool is_earlier = i == place.thread || threads[i].fenced < epoch;
      is_ordered &= !threads[i].has_unfenced_write && is_earlier;
    }
    has_published[block_serial - launch_serial - 1] = is_ordered;
    has_used_atomic = true;
  }
  const unsigned old = *at;
  *at = old >= limit ? 0 : old + addend;
  return old;
}

extern "C" {
#define HOOKS(bytes)                                              \
  void __tsan_read##bytes(void* at) { access(at, bytes, false); } \
  void __tsan_write##bytes(void* at) { access(at, bytes, true); } \
  void __tsan_unaligned_read##bytes(void* at) { access(at, bytes, false); } \
  void __tsan_unaligned_write##bytes(void* at) { access(at, bytes, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { access(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { access(at, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault("a misaligned access"); }
}
