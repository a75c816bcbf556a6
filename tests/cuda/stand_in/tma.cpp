// Tensor maps, TMA copies and the mbarriers that count their bytes.
//
// A copy lands as late as it may: when a thread waits for its phase.
#include <cstring>
#include <map>
#include <vector>

#include "driver.h"

namespace {

// The only kind that is emulated: rows of 16-bit values, in boxes of 128 bytes that are swizzled.
struct Tensor {
  const char* start;
  uint64_t width, height, row_bytes, box_rows;
};

// 16 bytes, which are zeros if they come from nowhere.
struct Piece {
  char* to;
  const char* from;
};

struct Mbarrier {
  unsigned phase = 0;
  bool has_arrival = false;
  size_t expected_bytes = 0;
  std::vector<Piece> pieces;
};

std::map<const void*, Mbarrier> mbarriers;

Mbarrier& find(const void* address) {
  access_mbarrier(address, false);
  if (!mbarriers.count(address)) fault("an mbarrier that was not initialised");
  return mbarriers[address];
}

void start_piece(Mbarrier& mbarrier, char* to, const char* from) {
  if (from) read_for_tma(from, 16);
  begin_tma_write(to, 16);
  mbarrier.pieces.push_back({to, from});
}

}  // namespace

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* start,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  ENTER;
  REQUIRE(current->capability >= 90, "the GPU has TMA");
  REQUIRE((uintptr_t)map % 64 == 0 && (uintptr_t)start % 16 == 0 && strides[0] % 16 == 0, "all is aligned");
  REQUIRE(sizes[0] > 0 && sizes[1] > 0 && strides[0] >= 2 * sizes[0] && box[1] >= 1 && box[1] <= 256, "sizes are in range");
  REQUIRE(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == 2 && box[0] == 64 && sizes[0] % 8 == 0 && steps[0] == 1 &&
              steps[1] == 1 && !interleave && swizzle == CU_TENSOR_MAP_SWIZZLE_128B && !fill,
          "the map is of the kind that is emulated");
  const Tensor tensor = {(const char*)start, sizes[0], sizes[1], strides[0], box[1]};
  memcpy(map, &tensor, sizeof tensor);
  return CUDA_SUCCESS;
}

void forget_mbarriers() { mbarriers.clear(); }

void gpu_mbarrier_init(void* address) {
  access_mbarrier(address, true);
  mbarriers[address] = {};
}

void gpu_mbarrier_arrive(void* address, unsigned bytes) {
  Mbarrier& mbarrier = find(address);
  if (mbarrier.has_arrival) fault("a race between two phases of an mbarrier");
  mbarrier.has_arrival = true;
  mbarrier.expected_bytes = bytes;
}

void gpu_mbarrier_wait(void* address, unsigned parity) {
  Mbarrier& mbarrier = find(address);
  const auto can_end = [&] { return mbarrier.has_arrival && mbarrier.expected_bytes == 16 * mbarrier.pieces.size(); };
  if (mbarrier.phase % 2 == parity && !can_end()) yield_to_other_warps();
  if (mbarrier.phase % 2 != parity) return;
  if (!can_end()) fault("a wait for an mbarrier whose bytes do not add up");
  for (const Piece& piece : mbarrier.pieces) {
    piece.from ? memcpy(piece.to, piece.from, 16) : memset(piece.to, 0, 16);
    end_tma_write(piece.to, 16);
  }
  mbarrier = {mbarrier.phase + 1, false, 0, {}};
}

void gpu_tma_copy_bytes(void* to, const void* from, unsigned bytes, void* address) {
  if (((uintptr_t)to | (uintptr_t)from | bytes) % 16) fault("a misaligned copy");
  Mbarrier& mbarrier = find(address);
  for (unsigned at = 0; at < bytes; at += 16) start_piece(mbarrier, (char*)to + at, (const char*)from + at);
}

void gpu_tma_copy_box(void* to, const void* map, unsigned column, unsigned row, void* address) {
  if ((uintptr_t)to % 1024 || column % 8) fault("a misaligned copy");
  Mbarrier& mbarrier = find(address);
  Tensor tensor;
  memcpy(&tensor, map, sizeof tensor);
  for (size_t at = 0; at < 128 * tensor.box_rows; at += 16) {
    const uint64_t y = row + at / 128, x = column + at % 128 / 2;
    const bool is_inside = y < tensor.height && x < tensor.width;
    start_piece(mbarrier, (char*)to + swizzled(at), is_inside ? tensor.start + y * tensor.row_bytes + 2 * x : nullptr);
  }
}
