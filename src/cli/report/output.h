// What the subcommands share for talking to people and programs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/json.h"

namespace blockscale::cli {

// A subcommand returns one of the first two, or throws.
enum ExitStatus : uint8_t { kDone = 0, kFailed = 1, kWrongUsage = 2 };

// The one document of a --json run.
void print_json(const Json& document);

// Text from a file, with whatever could move the cursor or start a new line written as \xNN.
std::string printable(std::string_view text);

}  // namespace blockscale::cli
