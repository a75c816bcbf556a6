// What the parts of the stand-in for libcuda share.
#pragma once
#include <cuda.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "machine.h"

struct CUctx_st {
  int device, capability, multiprocessors;
  size_t memory, used = 0;
  int retained = 0;
  // Memory, streams, events, modules and graphs, which must all be gone before the context is.
  std::set<const void*> objects;
  CUresult fault = CUDA_SUCCESS;
  // Milliseconds that its work has taken.
  double clock = 0;

  int shared_limit() const { return (capability == 80 ? 163 : capability == 90 ? 227 : 99) << 10; }
};

// One rank's part in a collective among the GPUs of this process.
struct Collective {
  virtual ~Collective() = default;
  // The same for all collectives of a group, or null once it is aborted.
  virtual const void* group() const = 0;
  // Says that its stream has reached it. Returns whether all ranks' streams have.
  virtual bool try_to_finish() = 0;
  virtual bool waits_for(int device) const = 0;
};

// Makes one run of a collective. A graph calls it for each launch.
typedef std::function<std::shared_ptr<Collective>()> CollectiveCall;

// One of the three.
struct Work {
  std::function<void()> run;
  std::shared_ptr<Collective> collective;
  // A send or a receive, which needs a peer. It says whether it is done.
  std::function<bool()> awaited = nullptr;
};

struct CUstream_st {
  CUcontext context;
  std::deque<Work> work;
  // The graph that takes its work while it is being captured.
  CUgraph capture = nullptr;
};

// The content of the file that stands for a DMA-BUF.
struct DmaBuf {
  char* start;
  size_t bytes;
};

extern std::mutex lock;
extern thread_local CUcontext current;

// Ends the process unless the rule holds.
void require(bool holds, const char* call, const char* rule);
// Checks the rules for any call in a context, and traces it.
void note(const char* call);
CUresult enqueue(CUstream stream, std::function<void()> work);
void enqueue_collective(CUstream stream, std::shared_ptr<Collective> collective);
// Puts a collective on a stream, or in the graph that is capturing it.
void add_collective(CUstream stream, CollectiveCall call);

#define REQUIRE(holds, rule) require(holds, __func__, rule)
#define OWNED(object) REQUIRE(current->objects.count(object), #object " is alive in the current context")
#define LOCKED std::lock_guard<std::mutex> guard(lock)
// For a call that frees something, which works even after a fault.
#define ENTER_ALWAYS LOCKED; note(__func__)
#define ENTER ENTER_ALWAYS; if (current->fault) return current->fault

template <typename T>
CUresult adopt(T** result, T* object) {
  current->objects.insert(*result = object);
  return CUDA_SUCCESS;
}

template <typename T>
CUresult destroy(T* object) {
  OWNED(object);
  current->objects.erase(object);
  delete object;
  return current->fault;
}
