// Files for tests of parsers and writers.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "base/error.h"

namespace blockscale {

// A new folder that is removed with its contents.
class Scratch {
 public:
  Scratch() {
    std::string pattern = std::filesystem::temp_directory_path() / "blockscale-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) fail(Status::kIo, "cannot make {}", pattern);
    folder_ = pattern;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  std::filesystem::path operator/(std::string_view name) const { return folder_ / name; }
  auto entries() const { return std::distance(std::filesystem::directory_iterator(folder_), {}); }

  std::filesystem::path write(std::string_view name, std::string_view contents) const {
    std::ofstream(folder_ / name, std::ios::binary) << contents;
    return folder_ / name;
  }

  std::string read(std::string_view name) const {
    std::ostringstream contents;
    contents << std::ifstream(folder_ / name, std::ios::binary).rdbuf();
    return contents.str();
  }

 private:
  std::filesystem::path folder_;
};

// The sentence that `action` fails with, or "" if it succeeds.
template <class Action>
std::string error_from(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

}  // namespace blockscale
