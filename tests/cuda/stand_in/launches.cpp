// The stand-in for libcuda: modules, launches and graphs.
//
//   STAND_IN_HANG      the name of a kernel that never ends
//   STAND_IN_CRASH     the name of a kernel that ends its process
//   STAND_IN_FAULT     the name of a kernel that faults
//   STAND_IN_MISROUND  the name of a kernel whose tensor cores keep a bit less
//   STAND_IN_FASTEST   words, separated by commas; by the GPU's clock, a kernel with none of them in its name takes an hour
//   STAND_IN_LAUNCHES  a file to which each launch appends its process id and its kernel's name
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>

#include "driver.h"

struct CUfunc_st {
  std::string name;
  const KernelInfo* kernel;
  unsigned shared_limit = 48 << 10;
};

struct CUmod_st {
  void* library;
  CUfunc_st function;
};

struct CUgraphNode_st {
  std::string name;
  Launch launch;
  bool follows_the_one_before = false;
  // Set in place of a launch.
  CollectiveCall collective = nullptr;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

CUgraphNode_st describe(const CUDA_KERNEL_NODE_PARAMS& p) {
  OWNED(p.func);
  REQUIRE(p.gridDimX >= 1 && p.gridDimX < 1u << 31 && p.gridDimY * p.gridDimZ == 1, "the grid is one row of blocks");
  REQUIRE(p.blockDimX >= 32 && p.blockDimX <= 1024 && p.blockDimX % 32 == 0 && p.blockDimY * p.blockDimZ == 1,
          "a block is up to 32 whole warps");
  REQUIRE(p.sharedMemBytes <= p.func->shared_limit, "shared memory past 48 KiB has been asked for");
  REQUIRE(p.kernelParams && !p.extra, "arguments come one way");
  const KernelInfo* kernel = p.func->kernel;
  Launch launch = {kernel, current->device, current->capability, p.gridDimX, p.blockDimX, p.sharedMemBytes, false, {}};
  // The real driver trusts the list. Tandem's has eight bytes for each argument and ends with a null.
  for (unsigned i = 0; i < kernel->parameters; i++) {
    REQUIRE(p.kernelParams[i], "there is an argument for each parameter");
    REQUIRE(kernel->sizes[i] <= 8 || i + 1 == kernel->parameters, "a longer argument comes last");
    memcpy(&launch.arguments[i], p.kernelParams[i], std::max<size_t>(kernel->sizes[i], 8));
    REQUIRE(kernel->sizes[i] >= 8 || launch.arguments[i] >> 32 == 0, "an argument fits its parameter");
  }
  REQUIRE(!p.kernelParams[kernel->parameters], "there is a parameter for each argument");
  return {p.func->name, launch};
}

bool is_slow(const std::string& kernel) {
  if (!getenv("STAND_IN_FASTEST")) return false;
  std::istringstream words(getenv("STAND_IN_FASTEST"));
  for (std::string word; std::getline(words, word, ',');) {
    if (kernel.find(word) != std::string::npos) return false;
  }
  return true;
}

CUresult start(const CUgraphNode_st& node, CUstream stream) {
  if (CUgraph graph = stream->capture) {
    const bool follows_a_kernel = graph->nodes.empty() || !graph->nodes.back().collective;
    REQUIRE(follows_a_kernel || !node.launch.starts_early, "only a kernel has a programmatic dependent");
    graph->nodes.emplace_back(node).follows_the_one_before = true;
    return CUDA_SUCCESS;
  }
  if (node.collective) return enqueue_collective(stream, node.collective()), CUDA_SUCCESS;
  return enqueue(stream, [=] {
    if (const char* log = getenv("STAND_IN_LAUNCHES")) std::ofstream(log, std::ios::app) << getpid() << " " << node.name << "\n";
    if (is_slow(node.name)) stream->context->clock += 3.6e6;
    if (node.name == (getenv("STAND_IN_CRASH") ?: "")) abort();
    while (node.name == (getenv("STAND_IN_HANG") ?: "")) pause();
    misrounds = node.name == (getenv("STAND_IN_MISROUND") ?: "");
    const std::string failure = node.name == (getenv("STAND_IN_FAULT") ?: "") ? "as asked" : run_kernel(node.launch);
    if (failure.empty()) return;
    fprintf(stderr, "stand-in: %s faults: %s\n", node.name.c_str(), failure.c_str());
    stream->context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
  });
}

}  // namespace

void add_collective(CUstream stream, CollectiveCall call) { start({"a collective", {}, false, call}, stream); }

// The image is the line that the stand-in for NVRTC writes.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER;
  int capability;
  const char* path = strchr((const char*)image, ' ');
  REQUIRE(sscanf((const char*)image, "sm_%d", &capability) == 1 && path, "the image is whole");
  if (capability != current->capability) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  void* library = dlopen(path + 1, RTLD_NOW);
  if (!library) REQUIRE(false, dlerror());
  return adopt(module, new CUmod_st{library, {}});
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  OWNED(module);
  if (!dlsym(module->library, name)) return CUDA_ERROR_NOT_FOUND;
  module->function = {name, (const KernelInfo*)dlsym(module->library, "kernel_info")};
  return adopt(function, &module->function);
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER_ALWAYS;
  OWNED(module);
  current->objects.erase(module);
  current->objects.erase(&module->function);
  delete module;
  return current->fault;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER;
  OWNED(function);
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= current->shared_limit(),
          "shared memory is within the architecture's limit");
  return function->shared_limit = value, CUDA_SUCCESS;
}

// Registers are not emulated.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads, size_t shared_bytes) {
  ENTER;
  OWNED(function);
  REQUIRE(shared_bytes <= function->shared_limit, "shared memory past 48 KiB has been asked for");
  const size_t reserved = 1024;
  *blocks = std::min<size_t>(2048 / threads, (current->shared_limit() + reserved) / (shared_bytes + reserved));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  ENTER;
  CUgraphNode_st node = describe({function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                                  c->blockDimZ, c->sharedMemBytes, arguments, extra, nullptr, nullptr});
  for (const CUlaunchAttribute* attribute = c->attrs; attribute < c->attrs + c->numAttrs; attribute++) {
    REQUIRE(attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && current->capability >= 90,
            "the GPU knows the attribute");
    node.launch.starts_early = attribute->value.programmaticStreamSerializationAllowed;
  }
  return start(node, c->hStream);
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  ENTER;
  return adopt(graph, new CUgraph_st);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ENTER;
  OWNED(stream);
  REQUIRE(mode == CU_STREAM_CAPTURE_MODE_RELAXED, "the capture allows the allocations of NCCL and of other threads");
  REQUIRE(!stream->capture, "the stream is not being captured yet");
  return adopt(&stream->capture, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER_ALWAYS;
  OWNED(stream);
  REQUIRE(stream->capture, "the stream is being captured");
  *graph = stream->capture;
  stream->capture = nullptr;
  return current->fault;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* parameters) {
  ENTER;
  OWNED(graph);
  REQUIRE(count == 0 || (count == 1 && !graph->nodes.empty() && *after == &graph->nodes.back()), "the nodes form a chain");
  *node = &graph->nodes.emplace_back(describe(*parameters));
  (*node)->follows_the_one_before = count > 0;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* edge,
                                size_t count) {
  ENTER;
  OWNED(graph);
  int version;
  cuDriverGetVersion(&version);
  REQUIRE(version >= 12030 && current->capability >= 90, "the driver and the GPU have programmatic edges");
  REQUIRE(count == 1 && graph->nodes.size() > 1 && *from == &graph->nodes.end()[-2] && *to == &graph->nodes.back(),
          "the nodes form a chain");
  REQUIRE(edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC && edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
          "the edge is programmatic");
  (*to)->follows_the_one_before = (*to)->launch.starts_early = true;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  ENTER;
  OWNED(graph);
  for (size_t i = 1; i < graph->nodes.size(); i++) {
    REQUIRE(graph->nodes[i].follows_the_one_before, "each node follows the one before, without which they could run at once");
  }
  return adopt(executable, new CUgraphExec_st{*graph});
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
  ENTER;
  OWNED(executable);
  return enqueue(stream, [] {});
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  ENTER;
  OWNED(executable);
  for (const CUgraphNode_st& node : executable->nodes) start(node, stream);
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER_ALWAYS;
  return destroy(graph);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  ENTER_ALWAYS;
  return destroy(executable);
}
