#include "support/tensor.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>

namespace blockscale::test {
namespace {

constexpr int64_t kGuardBytes = 4096;

std::vector<std::byte> poisoned(int64_t bytes, Poison poison) {
  if (poison != Poison::kNoise) return {static_cast<size_t>(bytes), std::byte(poison == Poison::kNan ? 0xFF : 0)};
  Random random(bytes);
  std::vector<std::byte> noise(std::min<int64_t>(bytes, 65521));
  std::ranges::generate(noise, [&] { return static_cast<std::byte>(random.bits()); });
  return repeated(noise, bytes);
}

// Under AddressSanitizer, which is built without CUDA, even reading a guard band is then a fault. Otherwise these two
// do nothing.
void seal_around(const Buffer& buffer, int64_t first_byte, int64_t end_byte) {
  ASAN_POISON_MEMORY_REGION(buffer.data(), first_byte);
  ASAN_POISON_MEMORY_REGION(buffer.data() + end_byte, buffer.bytes() - end_byte);
}

void unseal(const Buffer& buffer) { ASAN_UNPOISON_MEMORY_REGION(buffer.data(), buffer.bytes()); }

// Copies to or from the whole of `buffer`, guard bands included.
void copy_sealed(const Device& device, const Buffer& buffer, void* to, const void* from, int64_t first_byte,
                 int64_t end_byte) {
  unseal(buffer);
  copy_bytes(device, to, from, buffer.bytes());
  seal_around(buffer, first_byte, end_byte);
}

}  // namespace

Tensor::Tensor(const Device& device, DType dtype, int64_t rows, int64_t cols, Poison poison, Placement placement)
    : device_(device),
      dtype_(dtype),
      rows_(rows),
      cols_(cols),
      stride_(cols + placement.gap),
      first_byte_(kGuardBytes + placement.offset * dtype_bytes(dtype)),
      image_(poisoned(row_offset(rows) + kGuardBytes, poison)),
      buffer_(device, std::ssize(image_)) {
  copy_sealed(device_, buffer_, buffer_.data(), image_.data(), first_byte_, row_offset(rows_));
}

void Tensor::write(std::span<const double> values) {
  ASSERT_EQ(std::ssize(values), rows_ * cols_);
  for (int64_t row = 0; row < rows_; ++row) {
    std::byte* out = &image_[row_offset(row)];
    for (int64_t col = 0; col < cols_; ++col)
      store_float(out, dtype_, col, static_cast<float>(values[row * cols_ + col]));
  }
  copy_sealed(device_, buffer_, buffer_.data(), image_.data(), first_byte_, row_offset(rows_));
}

void Tensor::write(std::span<const int64_t> values) {
  ASSERT_EQ(std::ssize(values), rows_ * cols_);
  const int64_t size = dtype_bytes(dtype_);
  for (int64_t at = 0; at < std::ssize(values); ++at) {
    std::memcpy(&image_[row_offset(at / cols_) + at % cols_ * size], &values[at], size);  // The low bytes come first.
  }
  copy_sealed(device_, buffer_, buffer_.data(), image_.data(), first_byte_, row_offset(rows_));
}

std::vector<std::byte> Tensor::download() const {
  std::vector<std::byte> bytes(buffer_.bytes());
  copy_sealed(device_, buffer_, bytes.data(), buffer_.data(), first_byte_, row_offset(rows_));
  return bytes;
}

Values Tensor::read(std::string_view name) const {
  std::vector<std::byte> bytes = download();
  Values values(rows_ * cols_);
  for (int64_t row = 0; row < rows_; ++row) {
    std::byte* in = &bytes[row_offset(row)];
    for (int64_t col = 0; col < cols_; ++col) values[row * cols_ + col] = load_float(in, dtype_, col);
    std::memcpy(in, &image_[row_offset(row)], cols_ * dtype_bytes(dtype_));
  }
  if (std::memcmp(bytes.data(), image_.data(), bytes.size()) != 0) {
    const int64_t stray =
        (std::ranges::mismatch(bytes, image_).in1 - bytes.begin() - first_byte_) / dtype_bytes(dtype_);
    ADD_FAILURE() << name << " is [" << rows_ << ", " << cols_ << "] with a stride of " << stride_
                  << ", but was written at row " << stray / stride_ << ", column " << stray % stride_;
  }
  return values;
}

// A workspace can be large, so one stretch of poison is copied again and again.
GuardedScratch::GuardedScratch(const Device& device, int64_t bytes, Poison poison)
    : device_(device), bytes_(bytes), buffer_(device, bytes + 2 * kGuardBytes) {
  pattern_ = poisoned(std::min<int64_t>(buffer_.bytes(), 1 << 20), poison);
  copy_bytes(device_, buffer_.data(), pattern_.data(), std::ssize(pattern_));
  for (int64_t done = std::ssize(pattern_); done < buffer_.bytes(); done *= 2) {
    copy_bytes(device_, buffer_.data() + done, buffer_.data(), std::min(done, buffer_.bytes() - done));
  }
  copy_bytes(device_, data() + bytes_, pattern_.data(), kGuardBytes);
  seal_around(buffer_, kGuardBytes, kGuardBytes + bytes_);
}

std::byte* GuardedScratch::data() const { return buffer_.data() + kGuardBytes; }

void GuardedScratch::expect_guards_intact(std::string_view name) const {
  std::vector<std::byte> guard(kGuardBytes);
  unseal(buffer_);
  for (const int64_t start : {-kGuardBytes, bytes_}) {
    copy_bytes(device_, guard.data(), data() + start, kGuardBytes);
    const auto stray = std::ranges::mismatch(guard, pattern_).in1;
    EXPECT_TRUE(stray == guard.end()) << name << " has " << bytes_ << " bytes, but was written at "
                                      << start + (stray - guard.begin());
  }
  seal_around(buffer_, kGuardBytes, kGuardBytes + bytes_);
}

}  // namespace blockscale::test
