// A step's routing, as kernels pass it to each other. routing.rs allocates these records.
//
// An assignment is one row's use of one expert, and row r has those from r x active on. A replayed
// launch covers more rows and tiles than the step has, so kernels take their counts from here.
#pragma once
#include "common.cuh"

struct Assignment {
  u32 expert;
  float weight;
};

// Some assignments of one expert, which one block multiplies.
struct RowTile {
  u32 expert;
  // Their places among the assignments' indices, which are sorted by expert.
  u32 first, count;
};

struct Plan {
  u32 rows, tiles;

  DEVICE RowTile& tile(u32 index) { return ((RowTile*)(this + 1))[index]; }
};
