// What the fuzzers run. The tests run the same functions on the seeds, and on seeded damage to them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace blockscale::fuzz {

// Each takes any bytes, and gives whether they were sound from end to end. Refusing them is fine. Any exception is a
// finding: an internal error, one that is no Error, or a broken promise such as output that cannot be read back.
bool read_json(std::string_view text);
// A whole file. If it starts with kMeasuredHeader in place of a length, its header ends at the first line feed.
bool read_safetensors(std::string_view file);
bool read_gguf(std::string_view file);
// A model folder. A line "> NAME" starts each file. A shard has a line "NAME DTYPE WORD SIDE..." for each tensor, which
// is filled with that hexadecimal 32-bit word. So most changes leave the containers sound, and reach the layer reader.
bool read_model(std::string_view listing);

inline constexpr std::string_view kMeasuredHeader = "MEASURED";

// Sound inputs, in every dialect and family.
std::vector<std::string> json_seeds();
std::vector<std::string> safetensors_seeds();
std::vector<std::string> gguf_seeds();
std::vector<std::string> model_seeds();

struct Target {
  std::string_view name;
  bool (*read)(std::string_view);
  std::vector<std::string> (*seeds)();
};

inline constexpr std::array kTargets{
    Target{"json", read_json, json_seeds},
    Target{"safetensors", read_safetensors, safetensors_seeds},
    Target{"gguf", read_gguf, gguf_seeds},
    Target{"model", read_model, model_seeds},
};

// The file that a shard's lines stand for, with kMeasuredHeader for its length.
std::string shard_from_listing(std::string_view lines);

// `word` repeated, in little-endian order.
std::string filled(size_t bytes, uint32_t word);

}  // namespace blockscale::fuzz
