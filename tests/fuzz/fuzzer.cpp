// libFuzzer's entry points: `fuzzer --TARGET CORPUS [FLAGS]` adds the target's seeds to the folder CORPUS and fuzzes
// it. With a file in place of the folder, it runs that input once.
#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/atomic_file.h"
#include "base/error.h"
#include "fuzz/targets.h"

namespace {

const blockscale::fuzz::Target* target = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are libFuzzer's.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  using blockscale::fuzz::kTargets;
  for (const auto& known : kTargets) {
    if (*count >= 3 && (*arguments)[1] == fmt::format("--{}", known.name)) target = &known;
  }
  if (target == nullptr) {
    fmt::print(stderr, "usage: fuzzer --json|--safetensors|--gguf|--model CORPUS [FLAGS]\n");
    std::exit(2);
  }
  const std::filesystem::path corpus = (*arguments)[2];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : target->seeds())
    blockscale::write_file(corpus / fmt::format("seed-{}", number++), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target->read({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
