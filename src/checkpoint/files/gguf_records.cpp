#include "checkpoint/files/gguf_records.h"

namespace blockscale {
namespace {

// ggml ignores the sign bit, and reads 0x7F as zero. 0xFF stays the NaN that it is elsewhere.
constexpr uint8_t from_unsigned_e4m3(uint8_t byte) {
  if (byte == 0x7F) return 0;
  return byte == 0xFF ? byte : byte & 0x7F;
}

// Byte j of a block holds elements j and j + half, where ours hold 2j and 2j + 1.
template <int kBlockBytes>
void reorder_block(const uint8_t* __restrict theirs, uint8_t* __restrict ours) {
  for (int64_t pair = 0; pair < kBlockBytes / 2; ++pair) {
    const uint8_t even = theirs[2 * pair];
    const uint8_t odd = theirs[2 * pair + 1];
    ours[pair] = (even & 0x0F) | odd << 4;
    ours[pair + kBlockBytes / 2] = even >> 4 | (odd & 0xF0);
  }
}

template <Format kFormat>
void unpack_row(const uint8_t* record, int64_t blocks, uint8_t* codes, uint8_t* scales) {
  constexpr int kBlockBytes = block_size(kFormat) / 2;
  constexpr int64_t kBlocksPerRecord = kFormat == Format::kNvfp4 ? 4 : 1;
  for (int64_t first = 0; first < blocks; first += kBlocksPerRecord) {
    for (int64_t block = 0; block < kBlocksPerRecord; ++block) {
      scales[first + block] = kFormat == Format::kNvfp4 ? from_unsigned_e4m3(record[block]) : record[block];
      reorder_block<kBlockBytes>(record + kBlocksPerRecord + block * kBlockBytes,
                                 codes + (first + block) * kBlockBytes);
    }
    record += kBlocksPerRecord * (1 + kBlockBytes);
  }
}

}  // namespace

std::optional<Format> gguf_format(const Tensor& tensor) {
  if (tensor.dtype == "MXFP4") return Format::kMxfp4;
  if (tensor.dtype == "NVFP4") return Format::kNvfp4;
  return std::nullopt;
}

ScaledMatrix unpack_gguf_records(Format format, const Strided& records, int64_t cols,
                                 std::vector<std::vector<uint8_t>>& storage) {
  const int64_t row_bytes = code_bytes(format, cols);
  const int64_t blocks = cols / block_size(format);
  uint8_t* const codes = storage.emplace_back(records.rows * row_bytes).data();
  uint8_t* const scales = storage.emplace_back(records.rows * blocks).data();
  const auto unpack = format == Format::kNvfp4 ? unpack_row<Format::kNvfp4> : unpack_row<Format::kMxfp4>;
  MappedFile::prefetch(records.extent());
  for (int64_t row = 0; row < records.rows; ++row) {
    unpack(records.data + row * records.row_stride_bytes, blocks, codes + row * row_bytes, scales + row * blocks);
  }
  MappedFile::release(records.extent());
  return {format, records.rows, cols, codes, row_bytes, scales, blocks};
}

void decode_q8(std::span<const uint8_t> records, DType dtype, std::vector<uint8_t>& values) {
  constexpr int64_t kValues = 32;
  const int64_t count = std::ssize(records) / kQ8RecordBytes;
  values.resize(count * kValues * dtype_bytes(dtype));
  for (int64_t index = 0; index < count; ++index) {
    const uint8_t* record = &records[index * kQ8RecordBytes];
    const float scale = f16_to_float(record[0] | record[1] << 8);
    for (int64_t i = 0; i < kValues; ++i) {
      store_float(values.data(), dtype, index * kValues + i,
                  scale * static_cast<float>(static_cast<int8_t>(record[2 + i])));
    }
  }
}

}  // namespace blockscale
