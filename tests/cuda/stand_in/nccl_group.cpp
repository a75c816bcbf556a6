// A stand-in for NCCL's blocking collectives among the GPUs of one process.
//
// A collective ends once all ranks' streams have reached it, or its communicator is aborted. Ranks have to
// agree on each one's kind and size, and on the capture that it comes from, if any.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "nccl.h"

namespace {

constexpr int UINT32 = 3, SUM = 0;

enum Kind { ALL_GATHER, ALL_TO_ALL, ALL_REDUCE };

struct Signature {
  Kind kind;
  // From each rank.
  size_t bytes;
  // Which of its communicator's captured calls it is, from 1.
  unsigned capture;
};

// One collective, with the bytes of the ranks that have reached it.
struct Meeting {
  Signature signature;
  std::map<int, std::vector<char>> sent;
  size_t finished = 0;
};

struct Group {
  std::vector<int> devices;
  std::map<unsigned, Meeting> meetings;
};

struct Member {
  std::shared_ptr<Group> group;
  int rank;
  bool is_aborted = false;
  unsigned captured = 0, reached = 0;
};

std::set<const void*> members;

// The sends and receives since ncclGroupStart.
struct Move {
  char* memory;
  size_t bytes;
  int peer;
  Member* member;
  CUstream stream;
};
thread_local bool is_grouping;
thread_local std::vector<Move> sends, receives;

void deliver(const Meeting& meeting, int rank, char* to) {
  const auto [kind, bytes, capture] = meeting.signature;
  if (kind == ALL_REDUCE) memset(to, 0, bytes);
  for (const auto& [from, sent] : meeting.sent) {
    if (kind != ALL_REDUCE) {
      memcpy(to + from * bytes, sent.data() + (kind == ALL_TO_ALL ? rank * bytes : 0), bytes);
      continue;
    }
    for (size_t i = 0; i < bytes / 4; i++) ((unsigned*)to)[i] += ((const unsigned*)sent.data())[i];
  }
}

// One run of a call on its rank's stream.
class Run : public Collective {
 public:
  Run(Member* member, Signature signature, const char* from, char* to)
      : member(member), signature(signature), from(from), to(to) {}

  const void* group() const override { return member->is_aborted ? nullptr : member->group.get(); }

  bool waits_for(int device) const override {
    const std::vector<int>& devices = member->group->devices;
    const size_t rank = std::find(devices.begin(), devices.end(), device) - devices.begin();
    return meeting && rank < devices.size() && !meeting->sent.count(rank);
  }

  bool try_to_finish() override {
    if (member->is_aborted) return true;
    Group& group = *member->group;
    const size_t width = group.devices.size(), bytes = signature.bytes;
    const size_t sent = signature.kind == ALL_TO_ALL ? width * bytes : bytes;
    const size_t received = signature.kind == ALL_REDUCE ? bytes : width * bytes;
    const int device = group.devices[member->rank];
    REQUIRE(is_global(device, from, sent) && is_global(device, to, received), "its buffers are device memory until it is done");
    if (!meeting) {
      number = member->reached++;
      meeting = &group.meetings.try_emplace(number, Meeting{signature, {}}).first->second;
      const Signature first = meeting->signature;
      REQUIRE(first.kind == signature.kind && first.bytes == bytes, "all ranks make the same collectives in the same order");
      REQUIRE(first.capture == signature.capture, "all ranks replay the same capture, or none does");
      meeting->sent[member->rank].assign(from, from + sent);
    }
    if (meeting->sent.size() < width) return false;
    deliver(*meeting, member->rank, to);
    if (++meeting->finished == width) group.meetings.erase(number);
    return true;
  }

 private:
  Member* member;
  Signature signature;
  const char* from;
  char* to;
  unsigned number = 0;
  Meeting* meeting = nullptr;
};

int start(const char* call, Kind kind, const char* from, char* to, size_t bytes, Member* member, CUstream stream) {
  LOCKED;
  note(call);
  require(members.count(member) && !member->is_aborted, call, "the communicator is alive");
  require(stream->context == current && current->device == member->group->devices[member->rank], call,
          "the stream is on the communicator's GPU");
  const Signature signature = {kind, bytes, stream->capture ? ++member->captured : 0};
  add_collective(stream, [=] {
    require(!member->is_aborted, call, "no graph is started after its communicator's abort");
    return std::make_shared<Run>(member, signature, from, to);
  });
  return SUCCESS;
}

}  // namespace

bool is_in_group(const void* comm) {
  LOCKED;
  return members.count(comm);
}

int send_in_group(char* memory, size_t bytes, int peer, void* comm, CUstream stream, bool is_send) {
  REQUIRE(is_grouping, "ranks that send to each other do so within ncclGroupStart and ncclGroupEnd");
  (is_send ? sends : receives).push_back({memory, bytes, peer, (Member*)comm, stream});
  return SUCCESS;
}

int abort_in_group(void* comm) {
  LOCKED;
  Member* member = (Member*)comm;
  REQUIRE(!member->is_aborted, "a communicator is aborted once");
  return member->is_aborted = true, SUCCESS;
}

extern "C" {
int ncclCommInitAll(Member** comms, int count, const int* devices) {
  LOCKED;
  if (std::set<int>(devices, devices + count).size() != (size_t)count) return INVALID_USAGE;
  const auto group = std::make_shared<Group>(Group{{devices, devices + count}, {}});
  for (int rank = 0; rank < count; rank++) members.insert(comms[rank] = new Member{group, rank});
  return SUCCESS;
}

int ncclAllGather(const char* from, char* to, size_t count, int type, Member* comm, CUstream stream) {
  REQUIRE(type == UINT8, "it gathers bytes");
  return start(__func__, ALL_GATHER, from, to, count, comm, stream);
}

int ncclAllReduce(const char* from, char* to, size_t count, int type, int operation, Member* comm, CUstream stream) {
  REQUIRE(type == UINT32 && operation == SUM, "it sums whole numbers, since NCCL's order of additions varies");
  return start(__func__, ALL_REDUCE, from, to, 4 * count, comm, stream);
}

int ncclGroupStart() { return is_grouping = true, SUCCESS; }

// The only pattern that it knows is an all-to-all.
int ncclGroupEnd() {
  REQUIRE(is_grouping && !sends.empty(), "a group has begun");
  const Move first = sends[0];
  for (const std::vector<Move>* moves : {&sends, &receives}) {
    REQUIRE(moves->size() == first.member->group->devices.size(), "each rank sends to each, and receives from each");
    for (size_t peer = 0; peer < moves->size(); peer++) {
      const Move& move = (*moves)[peer];
      REQUIRE(move.peer == (int)peer && move.bytes == first.bytes && move.memory == moves->front().memory + peer * move.bytes &&
                  move.member == first.member && move.stream == first.stream,
              "the parts of an all-to-all lie in the order of the ranks");
    }
  }
  char* const to = receives[0].memory;
  is_grouping = false;
  sends.clear();
  receives.clear();
  return start(__func__, ALL_TO_ALL, first.memory, to, first.bytes, first.member, first.stream);
}
}
