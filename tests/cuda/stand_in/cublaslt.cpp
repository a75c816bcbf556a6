// A stand-in for the part of cuBLASLt that `tandem doctor` uses: a plain bfloat16 product of
// column-major matrices, the first perhaps transposed.
#include <cstdint>
#include <cstring>
#include <functional>

#include "instructions.h"

void run_on_stream(void* stream, std::function<void()> work);

namespace {

constexpr int SUCCESS = 0, INVALID_VALUE = 7;
constexpr int R_32F = 0, R_16BF = 14, COMPUTE_32F = 68, DESC_TRANSA = 3, PREF_MAX_WORKSPACE_BYTES = 1;

struct Layout {
  uint64_t rows, columns;
  int64_t stride;
};

struct Operation {
  int32_t transposes_a = 0;
};

float at(const uint16_t* values, const Layout& layout, uint64_t row, uint64_t column) {
  return __builtin_bit_cast(float, (uint32_t)values[column * layout.stride + row] << 16);
}

}  // namespace

extern "C" {
size_t cublasLtGetVersion() { return 130000; }
int cublasLtCreate(char** handle) { return *handle = new char, SUCCESS; }
int cublasLtDestroy(char* handle) { return delete handle, SUCCESS; }
int cublasLtMatmulPreferenceCreate(char** preference) { return *preference = new char, SUCCESS; }
int cublasLtMatmulPreferenceDestroy(char* preference) { return delete preference, SUCCESS; }
int cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, SUCCESS; }
int cublasLtMatmulDescDestroy(Operation* operation) { return delete operation, SUCCESS; }

int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns, int64_t stride) {
  if (type != R_16BF || stride < (int64_t)rows) return INVALID_VALUE;
  return *layout = new Layout{rows, columns, stride}, SUCCESS;
}

int cublasLtMatmulDescCreate(Operation** operation, int compute, int scale) {
  if (compute != COMPUTE_32F || scale != R_32F) return INVALID_VALUE;
  return *operation = new Operation, SUCCESS;
}

int cublasLtMatmulDescSetAttribute(Operation* operation, int attribute, const void* value, size_t bytes) {
  if (attribute != DESC_TRANSA || bytes != 4) return INVALID_VALUE;
  return memcpy(&operation->transposes_a, value, 4), SUCCESS;
}

int cublasLtMatmulPreferenceSetAttribute(char*, int attribute, const void*, size_t bytes) {
  return attribute == PREF_MAX_WORKSPACE_BYTES && bytes == 8 ? SUCCESS : INVALID_VALUE;
}

int cublasLtMatmulAlgoGetHeuristic(char*, Operation* operation, Layout* a, Layout* b, Layout*, Layout* d, char*, int,
                                   void*, int* found) {
  const bool fits = operation->transposes_a && a->rows == b->rows && d->rows == a->columns && d->columns == b->columns;
  return *found = 1, fits ? SUCCESS : INVALID_VALUE;
}

int cublasLtMatmul(char*, Operation*, const float* alpha, const uint16_t* a, Layout* a_layout, const uint16_t* b,
                   Layout* b_layout, const float* beta, const void*, Layout*, uint16_t* d, Layout* d_layout, const void*,
                   void*, size_t, void* stream) {
  if (*alpha != 1 || *beta != 0) return INVALID_VALUE;
  run_on_stream(stream, [=, first = *a_layout, second = *b_layout, result = *d_layout] {
    for (uint64_t column = 0; column < result.columns; column++) {
      for (uint64_t row = 0; row < result.rows; row++) {
        float sum = 0;
        for (uint64_t k = 0; k < first.rows; k++) sum += at(a, first, k, row) * at(b, second, k, column);
        d[column * result.stride + row] = gpu_round_to_bf16(sum);
      }
    }
  });
  return SUCCESS;
}
}
