// A tile of KEYS keys or values in shared memory, as swizzled panels of 64 bfloat16 values with a line for each key.
#pragma once
#include "common.cuh"

// In units of 16 bytes.
#define PANEL (KEYS * 8)

DEVICE u32 piece_at(u32 key, u32 piece) { return piece / 8 * PANEL + swizzled(key, piece % 8); }
