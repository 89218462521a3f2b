#include "checkpoint/files/json_file.h"

#include "base/error.h"
#include "base/limits.h"
#include "checkpoint/files/file_sniffing.h"

namespace blockscale {

Json read_json_file(const std::filesystem::path& path) {
  // The size is checked before the file is mapped, which a cap on memory may forbid.
  std::error_code reported_on_opening;
  if (const auto bytes = std::filesystem::file_size(path, reported_on_opening);
      !reported_on_opening && bytes > kMaxJsonBytes) {
    fail(Status::kBadFile, "{}: has {} bytes, past the limit of {} for a JSON file", path.string(), bytes,
         kMaxJsonBytes);
  }
  const MappedFile file(path);
  MappedFile::prefetch(file.bytes());
  refuse_lookalike(file, "JSON");
  return Json::parse(as_text(file.bytes()), path.string());
}

}  // namespace blockscale
