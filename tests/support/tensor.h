// An array on a device, between guard bands, with poison in every byte that is not one of its elements.
#pragma once

#include <gtest/gtest.h>

#include <span>
#include <vector>

#include "arch/buffer.h"
#include "support/seeded.h"

namespace blockscale::test {

enum class Poison : uint8_t { kNan, kZeros, kNoise };  // kNan is 0xFF: NaN in every float type, and -1.

// In elements.
struct Placement {
  int64_t gap = 0;     // Between rows.
  int64_t offset = 0;  // From an address aligned to 256 bytes.
};

class Tensor {
 public:
  Tensor(const Device& device, DType dtype, int64_t rows, int64_t cols, Poison poison = Poison::kNan,
         Placement placement = {});

  std::byte* data() const { return buffer_.data() + first_byte_; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }
  int64_t stride() const { return stride_; }

  void write(std::span<const double> values);
  void write(std::span<const int64_t> values);

  // Fails the test if a byte around or between the rows has changed.
  Values read(std::string_view name) const;
  // Whether it holds just what was last written.
  bool is_unchanged() const { return download() == image_; }

 private:
  std::vector<std::byte> download() const;
  int64_t row_offset(int64_t row) const { return first_byte_ + row * stride_ * dtype_bytes(dtype_); }

  Device device_;
  DType dtype_;
  int64_t rows_;
  int64_t cols_;
  int64_t stride_;
  int64_t first_byte_;
  std::vector<std::byte> image_;
  Buffer buffer_;
};

// Poisoned bytes for a call to use as it likes, between guard bands.
class GuardedScratch {
 public:
  GuardedScratch(const Device& device, int64_t bytes, Poison poison = Poison::kNan);

  std::byte* data() const;
  int64_t bytes() const { return bytes_; }
  void expect_guards_intact(std::string_view name) const;

 private:
  Device device_;
  int64_t bytes_;
  std::vector<std::byte> pattern_;
  Buffer buffer_;
};

}  // namespace blockscale::test
