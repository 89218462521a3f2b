// cuBLAS, as a yardstick. It is loaded when asked for, so that neither the build nor the command needs it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "arch/buffer.h"
#include "harness/case.h"

namespace blockscale {

// output = alpha * A * B^T + beta * output, summed in FP32. A is [m, k], B is [n, k], and all are contiguous rows.
struct CublasGemm {
  ProductSize size;
  DType operands = DType::kBf16;
  DType dtype = DType::kBf16;  // The operands' type, or F32.
  const void* a = nullptr;
  const void* b = nullptr;
  void* output = nullptr;
  float alpha = 1;
  float beta = 0;
  int64_t batch = 1;
  // The elements from one matrix of the batch to the next.
  int64_t a_step = 0;
  int64_t b_step = 0;
  int64_t output_step = 0;
};

class Cublas {
 public:
  // `device` must be current. Fails with kUnsupported if the library is not installed.
  explicit Cublas(const Device& device);
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  // "13.1.0"
  std::string version() const;
  void gemm(const CublasGemm& call, void* stream);

 private:
  struct Library;

  std::unique_ptr<const Library> library_;
  Buffer workspace_;
  void* handle_ = nullptr;
  int (*destroy_)(void*) = nullptr;
};

}  // namespace blockscale
