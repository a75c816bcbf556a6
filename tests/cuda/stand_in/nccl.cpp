// A stand-in for NCCL's non-blocking send and receive between two ranks, which may be in different
// processes. It ends the process at a call that breaks one of NCCL's documented rules.
//
// As with the real one, calls run in the order of their stream, a small send completes with no
// receiver, calls are matched by their order alone, a rank whose peer is gone waits until it is
// aborted, and two ranks cannot share a GPU unless their NCCL_HOSTID differs.
//
//   STAND_IN_FOLDER  a communicator is a folder there, with a file for each rank and for each message
//                    in flight; nothing moves while the file `nccl-stalls` exists there
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <thread>
#include <utility>

#include "nccl.h"

namespace {

constexpr size_t BUFFERED_BYTES = 64 << 10;

struct Id {
  char bytes[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

using Path = std::filesystem::path;

struct Communicator {
  Path folder;
  int rank;
  CUcontext context;
  std::thread::id thread = std::this_thread::get_id();
  bool is_joined = false, is_aborted = false;
  // A call that has yet to be put on its stream, which takes two polls.
  std::function<void()> pending;
  int polls = 0;
  unsigned messages = 0;
};

Path in_folder(const char* name) { return Path(getenv("STAND_IN_FOLDER")) / name; }

Path rank_file(const Path& folder, int rank) { return folder / ("rank-" + std::to_string(rank)); }

// No reader sees a part of the file.
void publish(const Path& file, const char* bytes, size_t count) {
  const Path draft = file.string() + ".draft";
  std::ofstream(draft).write(bytes, count);
  rename(draft, file);
}

// A rank's host and GPU, or nothing before it has joined.
std::string place_of(const Path& folder, int rank) {
  std::ifstream file(rank_file(folder, rank));
  return {std::istreambuf_iterator<char>(file), {}};
}

#define USE(comm)                                                                  \
  LOCKED;                                                                          \
  REQUIRE(!comm->is_aborted, "the communicator has not been aborted");             \
  REQUIRE(comm->thread == std::this_thread::get_id(), "one thread uses a communicator")

int start(const char* call, char* memory, size_t bytes, int type, int peer, Communicator* comm, CUstream stream, bool sends) {
  if (is_in_group(comm)) return send_in_group(memory, bytes, peer, comm, stream, sends);
  USE(comm);
  note(call);
  REQUIRE(comm->is_joined && !comm->pending, "the communicator's last call has finished");
  REQUIRE(current == comm->context && stream->context == current, "the stream is on the communicator's GPU");
  REQUIRE(type == UINT8 && peer == 1 - comm->rank && sends == (comm->rank == 0), "bytes go from rank 0 to rank 1");
  const auto has_begun = std::make_shared<bool>(false);
  const Path message = comm->folder / std::to_string(comm->messages++);
  auto is_done = [=] {
    if (comm->is_aborted) return true;
    if (exists(in_folder("nccl-stalls"))) return false;
    require(is_global(comm->context->device, memory, bytes), call, "its buffer is device memory until it is done");
    if (sends) {
      if (!std::exchange(*has_begun, true)) publish(message, memory, bytes);
      return bytes <= BUFFERED_BYTES || !exists(message);
    }
    if (!exists(message)) return false;
    require(file_size(message) == bytes, call, "a receive has the size of the send that it meets");
    std::ifstream(message).read(memory, bytes);
    return remove(message);
  };
  comm->polls = 0;
  comm->pending = [=] { stream->work.push_back({nullptr, nullptr, is_done}); };
  return IN_PROGRESS;
}

}  // namespace

extern "C" {
int ncclGetVersion(int* version) { return *version = atoi(getenv("STAND_IN_NCCL") ?: "22703"), SUCCESS; }
const char* ncclGetErrorString(int) { return "invalid usage"; }

int ncclGetUniqueId(Id* id) {
  std::string folder = in_folder("nccl-XXXXXX");
  if (!mkdtemp(folder.data())) return SYSTEM_ERROR;
  return strcpy((*id = {}).bytes, Path(folder).filename().c_str()), SUCCESS;
}

int ncclCommInitRankConfig(Communicator** comm, int ranks, Id id, int rank, Config* config) {
  ENTER_ALWAYS;
  REQUIRE(config && config->size >= sizeof(Config) && config->magic == 0xcafebeef, "the configuration is initialised");
  REQUIRE(config->blocking == 0, "it does not block, since a blocked call cannot be aborted");
  const Path folder = in_folder(id.bytes);
  REQUIRE(ranks == 2 && (rank == 0 || rank == 1) && place_of(folder, rank).empty(), "each rank uses an id once");
  const std::string place = std::to_string(current->device) + " on " + (getenv("NCCL_HOSTID") ?: "this host");
  publish(rank_file(folder, rank), place.data(), place.size());
  *comm = new Communicator{folder, rank, current, std::this_thread::get_id(), false, false, nullptr, 0, 0};
  return IN_PROGRESS;
}

int ncclCommGetAsyncError(Communicator* comm, int* state) {
  USE(comm);
  if (!comm->is_joined) {
    const std::string peer = place_of(comm->folder, 1 - comm->rank);
    if (peer == place_of(comm->folder, comm->rank)) return *state = INVALID_USAGE, SUCCESS;
    comm->is_joined = !peer.empty();
  }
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
  if (is_in_group(comm)) return abort_in_group(comm);
  USE(comm);
  note(__func__);
  return comm->is_aborted = true, SUCCESS;
}
}
