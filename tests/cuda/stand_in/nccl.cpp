// A stand-in for NCCL's non-blocking send and receive between two ranks in one process. It ends the
// process at a call that breaks one of NCCL's documented rules.
//
// As with the real one, a small send completes with no receiver, calls are matched by their order
// alone, and a rank whose peer is gone waits until it is aborted.
//
//   STAND_IN_FOLDER  nothing moves while the file `nccl-stalls` exists there
#include <unistd.h>

#include <cstring>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "driver.h"

namespace {

constexpr int SUCCESS = 0, INVALID_USAGE = 5, IN_PROGRESS = 7, UINT8 = 1;
constexpr size_t BUFFERED_BYTES = 64 << 10;

struct Id {
  char bytes[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

struct Group {
  int devices[2] = {-1, -1};
  std::deque<std::vector<char>> in_flight;
};

struct Communicator {
  Group* group;
  int rank;
  CUcontext context;
  std::thread::id thread = std::this_thread::get_id();
  bool is_joined = false, is_aborted = false;
  // A call that has yet to be put on its stream, which takes two polls.
  std::function<void()> pending;
  int polls = 0;
};

std::deque<Group>& groups = *new std::deque<Group>;

bool stalls() { return access((std::string(getenv("STAND_IN_FOLDER")) + "/nccl-stalls").c_str(), F_OK) == 0; }

#define USE(comm)                                                                  \
  LOCKED;                                                                          \
  REQUIRE(!comm->is_aborted, "the communicator has not been aborted");             \
  REQUIRE(comm->thread == std::this_thread::get_id(), "one thread uses a communicator")

int start(const char* call, char* memory, size_t bytes, int type, int peer, Communicator* comm, CUstream stream, bool sends) {
  USE(comm);
  note(call);
  REQUIRE(comm->is_joined && !comm->pending, "the communicator's last call has finished");
  REQUIRE(current == comm->context && stream->context == current, "the stream is on the communicator's GPU");
  REQUIRE(type == UINT8 && peer == 1 - comm->rank && sends == (comm->rank == 0), "bytes go from rank 0 to rank 1");
  const auto has_begun = std::make_shared<bool>(false);
  auto is_done = [=] {
    auto& in_flight = comm->group->in_flight;
    if (comm->is_aborted) return true;
    if (stalls()) return false;
    require(is_global(comm->context->device, memory, bytes), call, "its buffer is device memory until it is done");
    if (sends) {
      if (!*has_begun) in_flight.emplace_back(memory, memory + bytes);
      *has_begun = true;
      return bytes <= BUFFERED_BYTES || in_flight.empty();
    }
    if (in_flight.empty()) return false;
    require(in_flight.front().size() == bytes, call, "a receive has the size of the send that it meets");
    memcpy(memory, in_flight.front().data(), bytes);
    in_flight.pop_front();
    return true;
  };
  comm->polls = 0;
  comm->pending = [=] { stream->awaited = is_done; };
  return IN_PROGRESS;
}

}  // namespace

extern "C" {
int ncclGetVersion(int* version) { return *version = atoi(getenv("STAND_IN_NCCL") ?: "22703"), SUCCESS; }
const char* ncclGetErrorString(int) { return "invalid usage"; }

int ncclGetUniqueId(Id* id) {
  LOCKED;
  Group* group = &groups.emplace_back();
  return memcpy(&(*id = {}), &group, sizeof group), SUCCESS;
}

int ncclCommInitRankConfig(Communicator** comm, int ranks, Id id, int rank, Config* config) {
  ENTER_ALWAYS;
  REQUIRE(config && config->size >= sizeof(Config) && config->magic == 0xcafebeef, "the configuration is initialised");
  REQUIRE(config->blocking == 0, "it does not block, since a blocked call cannot be aborted");
  Group* group;
  memcpy(&group, &id, sizeof group);
  REQUIRE(ranks == 2 && (rank == 0 || rank == 1) && group->devices[rank] < 0, "each rank uses an id once");
  group->devices[rank] = current->device;
  *comm = new Communicator{group, rank, current, std::this_thread::get_id(), false, false, nullptr, 0};
  return IN_PROGRESS;
}

int ncclCommGetAsyncError(Communicator* comm, int* state) {
  USE(comm);
  const int* devices = comm->group->devices;
  if (devices[0] == devices[1]) return *state = INVALID_USAGE, SUCCESS;
  comm->is_joined = devices[1 - comm->rank] >= 0;
  if (comm->pending && ++comm->polls == 2) std::exchange(comm->pending, nullptr)();
  return *state = comm->is_joined && !comm->pending ? SUCCESS : IN_PROGRESS, SUCCESS;
}

int ncclSend(char* from, size_t count, int type, int peer, Communicator* comm, CUstream stream) {
  return start(__func__, from, count, type, peer, comm, stream, true);
}

int ncclRecv(char* to, size_t count, int type, int peer, Communicator* comm, CUstream stream) {
  return start(__func__, to, count, type, peer, comm, stream, false);
}

int ncclCommAbort(Communicator* comm) {
  USE(comm);
  note(__func__);
  return comm->is_aborted = true, SUCCESS;
}
}
