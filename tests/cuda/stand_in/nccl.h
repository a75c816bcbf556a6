// What the two parts of the stand-in for NCCL share.
#pragma once
#include "driver.h"

constexpr int SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, IN_PROGRESS = 7, UINT8 = 1;

// ---- nccl_group.cpp

// Whether a communicator is one of a group that ncclCommInitAll made.
bool is_in_group(const void* comm);
int send_in_group(char* memory, size_t bytes, int peer, void* comm, CUstream stream, bool sends);
int abort_in_group(void* comm);
