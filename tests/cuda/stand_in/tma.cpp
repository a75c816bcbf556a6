// Tensor maps, TMA copies and the mbarriers that count their bytes.
//
// A copy lands as late as it may: when a thread waits for its phase.
#include <cstring>
#include <map>
#include <vector>

#include "driver.h"

namespace {

// Only three dimensions are emulated, with the 128-byte swizzle or with none.
struct Tensor {
  const char* start;
  uint64_t element_bytes, sizes[3], strides[2];
  uint32_t box[3];
  bool is_swizzled;
};

static_assert(sizeof(Tensor) <= sizeof(CUtensorMap));

// 16 bytes, which are zeros if they come from nowhere.
struct Piece {
  char* to;
  const char* from;
};

struct Mbarrier {
  unsigned agent, arrivals_in_phase;
  unsigned phase = 0, arrivals = 0;
  size_t expected_bytes = 0;
  std::vector<Piece> pieces = {};
  // What comes before the arrivals so far, and before the end of the last phase.
  VectorClock arrived = {}, ended = {};

  bool can_end_phase() const { return arrivals == arrivals_in_phase && expected_bytes == 16 * pieces.size(); }

  void end_phase() {
    for (const Piece& piece : pieces) {
      piece.from ? memcpy(piece.to, piece.from, 16) : memset(piece.to, 0, 16);
      end_tma_write(piece.to, 16, agent);
    }
    arrived.times[agent] = now++;
    ended = arrived;
    pieces.clear();
    arrivals = expected_bytes = 0;
    phase++;
    note_progress();
  }
};

std::map<const void*, Mbarrier> mbarriers;

Mbarrier& find(const void* address) {
  access_mbarrier(address, false);
  if (!mbarriers.count(address)) fault("an mbarrier that was not initialised");
  return mbarriers.at(address);
}

void start_piece(Mbarrier& mbarrier, char* to, const char* from) {
  if (from) read_for_tma(from, 16);
  begin_tma_write(to, 16);
  mbarrier.pieces.push_back({to, from});
  note_progress();
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* start,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  ENTER;
  REQUIRE(current->capability >= 90, "the GPU has TMA");
  const uint64_t bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : type == CU_TENSOR_MAP_DATA_TYPE_UINT64 ? 8 : 0;
  const bool is_swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  REQUIRE(bytes && rank == 3 && sizes[0] * bytes % 16 == 0 && steps[0] * steps[1] * steps[2] == 1 && !interleave && !fill &&
              (is_swizzled ? box[0] * bytes == 128 : swizzle == CU_TENSOR_MAP_SWIZZLE_NONE),
          "the map is of a kind that is emulated");
  REQUIRE((uintptr_t)map % 64 == 0 && ((uintptr_t)start | strides[0] | strides[1] | box[0] * bytes) % 16 == 0, "all is aligned");
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(sizes[i] >= 1 && sizes[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256, "sizes are in range");
  }
  REQUIRE(strides[0] >= bytes * sizes[0] && strides[1] >= strides[0] && strides[1] < 1ull << 40, "strides are in range");
  const Tensor tensor = {(const char*)start,       bytes, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]},
                         {box[0], box[1], box[2]}, is_swizzled};
  memset(map, 0, sizeof *map);
  memcpy(map, &tensor, offsetof(Tensor, is_swizzled) + sizeof is_swizzled);
  return CUDA_SUCCESS;
}

void forget_mbarriers() { mbarriers.clear(); }

void require_no_tma_in_flight() {
  for (const auto& [address, mbarrier] : mbarriers) {
    if (!mbarrier.pieces.empty()) fault("a race with a TMA copy that was never waited for");
  }
}

void gpu_mbarrier_init(void* address, unsigned arrivals) {
  access_mbarrier(address, true);
  const unsigned agent = MAX_WARPS + mbarriers.size();
  if (agent == MAX_AGENTS || mbarriers.count(address)) fault("more mbarriers than are emulated");
  mbarriers.insert({address, {agent, arrivals}});
}

void gpu_mbarrier_arrive(void* address, unsigned bytes) {
  Mbarrier& mbarrier = find(address);
  if (mbarrier.arrivals == mbarrier.arrivals_in_phase) fault("a race between two phases of an mbarrier");
  mbarrier.arrivals++;
  mbarrier.expected_bytes += bytes;
  mbarrier.arrived.merge(own_clock());
  note_progress();
  if (mbarrier.pieces.empty() && mbarrier.can_end_phase()) mbarrier.end_phase();
}

void gpu_mbarrier_wait(void* address, unsigned parity) {
  Mbarrier& mbarrier = find(address);
  while (mbarrier.phase % 2 == parity) mbarrier.can_end_phase() ? mbarrier.end_phase() : yield_to_other_warps();
  own_clock().merge(mbarrier.ended);
}

void gpu_tma_copy_box(void* to, const void* map, unsigned first, unsigned second, unsigned third, void* address) {
  Tensor tensor;
  memcpy(&tensor, map, sizeof tensor);
  if ((uintptr_t)to % (tensor.is_swizzled ? 1024 : 128) || first * tensor.element_bytes % 16) fault("a misaligned copy");
  Mbarrier& mbarrier = find(address);
  const size_t line_bytes = tensor.box[0] * tensor.element_bytes;
  for (size_t at = 0; at < line_bytes * tensor.box[1] * tensor.box[2]; at += 16) {
    const uint64_t x = first + at % line_bytes / tensor.element_bytes;
    const uint64_t y = second + at / line_bytes % tensor.box[1], z = third + at / line_bytes / tensor.box[1];
    const bool is_inside = x < tensor.sizes[0] && y < tensor.sizes[1] && z < tensor.sizes[2];
    const char* from = tensor.start + x * tensor.element_bytes + y * tensor.strides[0] + z * tensor.strides[1];
    start_piece(mbarrier, (char*)to + (tensor.is_swizzled ? swizzled(at) : at), is_inside ? from : nullptr);
  }
}
