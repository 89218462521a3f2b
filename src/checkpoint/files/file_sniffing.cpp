#include "checkpoint/files/file_sniffing.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

#include "base/error.h"

namespace blockscale {
namespace {

struct Lookalike {
  std::string_view start;  // In lower case.
  std::string_view what;
  std::string_view remedy;
};

constexpr std::string_view kDownloadAgain = "the download failed, so fetch the file again";
constexpr std::string_view kSaveAsUtf8 = "save it as UTF-8";

constexpr std::array kLookalikes{
    Lookalike{"version https://git-lfs", "a Git LFS pointer", "run 'git lfs pull'"},
    Lookalike{"/annex/objects/", "a git-annex pointer", "run 'git annex get'"},
    Lookalike{"<!doctype", "an HTML page", kDownloadAgain},
    Lookalike{"<html", "an HTML page", kDownloadAgain},
    Lookalike{"<head", "an HTML page", kDownloadAgain},
    Lookalike{"<?xml", "an XML page", kDownloadAgain},
    Lookalike{"{\"error\"", "a server's error message", kDownloadAgain},
    Lookalike{"entry not found", "a server's error message", kDownloadAgain},
    Lookalike{"access to model", "a server's error message", "log in and fetch the file again"},
    Lookalike{"pk\x03\x04", "a zip archive, as torch.save writes", "save the weights as safetensors"},
    Lookalike{"gguf", "a GGUF file", "name the file itself, not its folder"},
    Lookalike{"\x1f\x8b\x08", "a gzip archive", "unpack it"},
    Lookalike{"\xff\xfe", "UTF-16 text", kSaveAsUtf8},
    Lookalike{"\xfe\xff", "UTF-16 text", kSaveAsUtf8},
};

}  // namespace

void refuse_lookalike(const MappedFile& file, std::string_view expected) {
  const std::string path = file.path().string();
  if (file.bytes().empty()) fail(Status::kBadFile, "{}: is empty, not {}", path, expected);
  std::string start(as_text(file.bytes()).substr(0, 256));
  start.erase(0, start.find_first_not_of(" \t\r\n\xEF\xBB\xBF"));
  std::ranges::transform(start, start.begin(), [](unsigned char letter) { return std::tolower(letter); });
  for (const Lookalike& lookalike : kLookalikes) {
    if (start.starts_with(lookalike.start)) {
      fail(Status::kBadFile, "{}: is {}, not {}; {}", path, lookalike.what, expected, lookalike.remedy);
    }
  }
}

}  // namespace blockscale
