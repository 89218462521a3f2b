#pragma once

#include <filesystem>
#include <string_view>

namespace blockscale::cli {

// A file that this process alone may add to, for as long as the object lives. It is made if it is absent.
class LockedFile {
 public:
  explicit LockedFile(std::filesystem::path path);
  LockedFile(const LockedFile&) = delete;
  LockedFile& operator=(const LockedFile&) = delete;
  ~LockedFile();

  // Adds all of the text, or fails and leaves the file as it was.
  void append(std::string_view text) const;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace blockscale::cli
