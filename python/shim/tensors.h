// What every op does between PyTorch's tensors and the C API. Only the stable ABI is used.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "blockscale/blockscale.h"

namespace blockscale::shim {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Optional = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

inline constexpr int64_t kRowAlignment = 16;  // A GPU reads rows that start at multiples of this many bytes.

// The sentence of this thread's last refusal. Newer PyTorch makes a RuntimeError of any exception that its stable ABI
// lets us throw, so the package tells a bad argument by this.
inline thread_local std::string last_refusal;

// Throws the pieces as one sentence.
template <class... Pieces>
[[noreturn]] void refuse(const Pieces&... pieces) {
  std::ostringstream sentence;
  (sentence << ... << pieces);
  last_refusal = sentence.str();
  throw std::invalid_argument(last_refusal);
}

// Throws the library's last error unless the status is BLOCKSCALE_OK.
void check(blockscale_status status);

// "bfloat16", and "bfloat16 [2, 3] on cuda:0".
std::string name_of(ScalarType type);
std::string describe(const Tensor& tensor);

blockscale_device device_of(const Tensor& tensor);
// PyTorch's current stream on that device.
void* stream_of(blockscale_device device);
void check_device(const Tensor& tensor, const char* name, blockscale_device device);
// BF16, F16 or F32.
blockscale_dtype float_dtype(ScalarType type, const char* name);
// Int or Long.
ScalarType index_type(const Tensor& tensor, const char* name);
// Returns them as contiguous int32.
Tensor checked_group_sizes(const Tensor& sizes, blockscale_device device, int64_t groups);

Shape shape_of(const Tensor& tensor);
// The tensor's shape with another last dimension.
Shape with_cols(const Tensor& tensor, int64_t cols);
// Contiguous and uninitialised.
Tensor empty(blockscale_device device, const Shape& shape, ScalarType type);
// The tensor itself if it is contiguous, aligned and of that type; otherwise a copy that is.
Tensor dense(const Tensor& tensor, ScalarType type, int64_t alignment_bytes = 1);

// Null for a tensor that is absent or empty.
void* data_of(const Optional& tensor);
inline float* floats_of(const Optional& tensor) { return static_cast<float*>(data_of(tensor)); }
void check_like(const Tensor& tensor, const char* name, blockscale_device device, ScalarType type, const Shape& shape);
// Checks it so too, and gives it contiguous and aligned to 16 bytes.
Optional checked_dense(const Optional& tensor, const char* name, blockscale_device device, ScalarType type,
                       const Shape& shape);

// A tensor [..., cols] as rows one stride apart. It holds a copy if the tensor's own are not, or are misaligned.
struct Rows {
  Rows(const Tensor& source, const char* name, int64_t alignment_bytes = 1);

  Tensor tensor;
  void* data = nullptr;
  int64_t count = 1;
  int64_t cols = 0;
  int64_t stride = 0;  // In elements.
};

// From PyTorch's allocator, which knows about streams and graphs. Aligned to 256 bytes.
struct Workspace {
  Workspace(blockscale_device device, int64_t size_bytes);

  std::optional<Tensor> tensor;
  void* data = nullptr;
  int64_t bytes;
};

// Each op has two overloads. Python gives `default` a backward, which costs microseconds a call; `no_grad` has none.
// Take no `str` in a signature: torch 2.11 leaks each one that it unboxes.
struct Op {
  const char* name;
  const char* signature;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

template <class Library>
void define_ops(Library& library, std::span<const Op> ops) {
  for (const Op& op : ops) {
    for (const char* overload : {"", ".no_grad"}) library.def((std::string(op.name) + overload + op.signature).c_str());
  }
}

template <class Library>
void implement_ops(Library& library, std::span<const Op> ops) {
  for (const Op& op : ops) {
    for (const char* overload : {"", ".no_grad"}) library.impl((std::string(op.name) + overload).c_str(), op.kernel);
  }
}

#define BLOCKSCALE_REGISTER_OPS(ops)                                                   \
  STABLE_TORCH_LIBRARY_FRAGMENT(blockscale, library) { define_ops(library, ops); }     \
  STABLE_TORCH_LIBRARY_IMPL(blockscale, CPU, library) { implement_ops(library, ops); } \
  STABLE_TORCH_LIBRARY_IMPL(blockscale, CUDA, library) { implement_ops(library, ops); }

}  // namespace blockscale::shim
