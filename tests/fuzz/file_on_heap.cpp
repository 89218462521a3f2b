// Takes the place of base/mapped_file.cpp in the fuzzer: AddressSanitizer guards the ends of heap blocks, not mappings.
#include <fstream>
#include <utility>

#include "base/error.h"
#include "base/mapped_file.h"

namespace blockscale {

MappedFile::MappedFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  const size_t size = std::filesystem::file_size(path_, error);
  if (error) fail(Status::kIo, "{}: {}", path_.string(), error.message());
  if (size == 0) return;
  auto* const data = new uint8_t[size];
  std::ifstream(path_, std::ios::binary).read(reinterpret_cast<char*>(data), static_cast<std::streamsize>(size));
  bytes_ = {data, size};
}

MappedFile::~MappedFile() { delete[] bytes_.data(); }

// Reads both ends, so that a part that leaves its file is found.
void MappedFile::prefetch(std::span<const uint8_t> part) {
  [[maybe_unused]] const volatile int ends = part.empty() ? 0 : part.front() + part.back();
}

void MappedFile::release(std::span<const uint8_t> part) { prefetch(part); }

}  // namespace blockscale
