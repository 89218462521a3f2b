#include "support/guarded_matrix.h"

#include <algorithm>

namespace blockscale::test {
namespace {

constexpr uint8_t kPoison = 0xFF;

}  // namespace

GuardedBytes::GuardedBytes(const Device& device, int64_t rows, int64_t cols, Placement placement)
    : device_(device),
      rows_(rows),
      cols_(cols),
      stride_(cols + placement.gap),
      offset_(placement.offset),
      memory_(device, offset_ + rows * stride_) {}

void GuardedBytes::write(std::span<const uint8_t> bytes) const {
  Bytes image(rows_ * stride_, kPoison);
  for (int64_t row = 0; row < rows_; ++row) std::copy_n(&bytes[row * cols_], cols_, &image[row * stride_]);
  copy_bytes(device_, data(), image.data(), std::ssize(image));
}

Bytes GuardedBytes::read(std::string_view name) const {
  memory_.expect_guards_intact(name);
  Bytes image(memory_.bytes());
  copy_bytes(device_, image.data(), memory_.data(), memory_.bytes());
  Bytes bytes;
  for (int64_t row = 0; row < rows_; ++row) {
    const auto first = image.begin() + offset_ + row * stride_;
    bytes.insert(bytes.end(), first, first + cols_);
    std::fill_n(first, cols_, kPoison);
  }
  EXPECT_EQ(std::ranges::count(image, kPoison), std::ssize(image)) << name << " was written between its rows";
  return bytes;
}

GuardedMatrix::GuardedMatrix(const Device& device, Format format, ScaleLayout layout, int64_t rows, int64_t cols,
                             Placement placement)
    : codes(device, rows, code_bytes(format, cols), placement),
      scales(device, layout == ScaleLayout::kLinear ? rows : 1,
             scale_bytes(layout, layout == ScaleLayout::kLinear ? 1 : rows, cols / block_size(format)), placement),
      global_scale(device, DType::kF32, 1, 1),
      output{format, rows, cols, codes.data(), codes.stride(), scales.data(), scales.stride(), layout},
      view(view_as<InputMatrix>(output)) {}

}  // namespace blockscale::test
