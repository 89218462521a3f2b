// Tiny sound models for the fuzzers to start from.
#include <fmt/ranges.h>

#include <functional>
#include <ranges>

#include "base/math.h"
#include "checkpoint/model/dialects.h"
#include "checkpoint/model/quantization_config.h"
#include "fuzz/targets.h"

namespace blockscale::fuzz {
namespace {

// Words that fill a tensor with ones.
constexpr uint32_t kBf16Ones = 0x3F803F80;
constexpr uint32_t kF32One = 0x3F800000;
constexpr uint32_t kE2m1Ones = 0x22222222;
constexpr uint32_t kE4m3Ones = 0x38383838;
constexpr uint32_t kE8m0Ones = 0x7F7F7F7F;

constexpr int64_t kWidth = 32;

std::string line(const std::string& name, std::string_view dtype, uint32_t word, const Shape& shape) {
  return fmt::format("{} {} {:x} {}\n", name, dtype, word, fmt::join(shape, " "));
}

Shape with_last_divided(Shape shape, int64_t divisor) {
  shape.back() /= divisor;
  return shape;
}

// Each gives the lines of the weight with that name and shape.
using Speller = std::function<std::string(const std::string& name, const Shape& shape)>;

std::string plain(const std::string& name, const Shape& shape) { return line(name, "BF16", kBf16Ones, shape); }

Speller spelled(const Spelling& spelling, Format format) {
  return [spelling, format](const std::string& name, const Shape& shape) {
    const bool nvfp4 = format == Format::kNvfp4;
    const Shape blocks = with_last_divided(shape, block_size(format));
    Shape codes = spelling.codes_in_blocks ? blocks : with_last_divided(shape, is_fp4(format) ? 2 : 1);
    if (spelling.codes_in_blocks) codes.push_back(16);
    const auto named = [&](std::string_view suffix) { return name + std::string(suffix); };
    return line(named(spelling.codes), is_fp4(format) ? "U8" : "F8_E4M3", kE2m1Ones, codes) +
           line(named(spelling.scales), nvfp4 ? "F8_E4M3" : "U8", nvfp4 ? kE4m3Ones : kE8m0Ones, blocks) +
           (nvfp4 ? line(named(spelling.global_scale), "F32", kF32One, {1}) : "");
  };
}

std::string mlp(const std::string& prefix, const Speller& spell,
                const std::array<std::string, 3>& parts = {"gate_proj", "up_proj", "down_proj"}) {
  std::string lines;
  for (const std::string& part : parts) lines += spell(prefix + part + ".weight", {kWidth, kWidth});
  return lines;
}

std::string gpt_oss(const Speller& spell) {
  return spell("mlp.experts.gate_up_proj", {2, 2 * kWidth, kWidth}) +
         spell("mlp.experts.down_proj", {2, kWidth, kWidth}) + plain("mlp.experts.gate_up_proj_bias", {2, 2 * kWidth}) +
         plain("mlp.experts.down_proj_bias", {2, kWidth}) + plain("mlp.router.weight", {2, kWidth}) +
         plain("mlp.router.bias", {2});
}

std::string granite(const Speller& spell) {
  return spell("0.ffn.input_linear.weight", {2, 2 * kWidth, kWidth}) +
         spell("0.ffn.output_linear.weight", {2, kWidth, kWidth}) + plain("0.ffn.router.layer.weight", {2, kWidth});
}

std::string config(std::string_view model_type, const Json& quantization = {}, const Json::Object& more = {}) {
  Json::Object members{{"model_type", model_type}, {"hidden_act", "silu"},     {"hidden_size", kWidth},
                       {"num_hidden_layers", 1},   {"num_experts_per_tok", 1}, {"quantization_config", quantization}};
  members.insert(members.end(), more.begin(), more.end());
  return Json(members).dump();
}

QuantizationConfig declared(Dialect dialect, Format format) {
  const std::vector<Module> modules{{.name = "mlp.experts", .kind = ModuleKind::kExperts, .format = format},
                                    {.name = "mlp.gate"},
                                    {.name = "visual.0.qkv"}};
  return quantization_config(Config({}, "config"), modules, dialect, /*is_named=*/true);
}

std::string folder(const std::string& config_text, const std::string& lines) {
  return fmt::format("> config.json\n{}\n> model.safetensors\n{}", config_text, lines);
}

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

class GgufBuilder {
 public:
  explicit GgufBuilder(std::string architecture) : architecture_(std::move(architecture)) {
    key("general.architecture", kString, text(architecture_));
    key("tokens", kArray, bytes_of(kString) + bytes_of(uint64_t{2}) + text("a") + text("b"));
  }

  GgufBuilder& count(const std::string& name, uint32_t value) { return key(name, kU32, bytes_of(value)); }
  GgufBuilder& option(const std::string& name, uint32_t value) { return count(architecture_ + "." + name, value); }

  GgufBuilder& floats(const std::string& name, const Shape& shape) {
    return tensor(name, shape, 0, 1, filled(4, kF32One));
  }
  GgufBuilder& q8(const std::string& name, const Shape& shape) {
    return tensor(name, shape, 8, 32, filled(34, kE4m3Ones));
  }
  GgufBuilder& fp4(Format format, const std::string& name, const Shape& shape) {
    if (format == Format::kMxfp4) return tensor(name, shape, 39, 32, filled(1, kE8m0Ones) + filled(16, kE2m1Ones));
    return tensor(name, shape, 40, 64, filled(4, kE4m3Ones) + filled(32, kE2m1Ones));
  }

  std::string file() const {
    return padded("GGUF" + bytes_of(uint32_t{3}) + bytes_of(tensors_) + bytes_of(keys_) + metadata_ + table_) + data_;
  }

 private:
  static constexpr uint32_t kU32 = 4;
  static constexpr uint32_t kString = 8;
  static constexpr uint32_t kArray = 9;

  static std::string text(const std::string& string) { return bytes_of(uint64_t{string.size()}) + string; }
  static std::string padded(std::string bytes) {
    bytes.resize(round_up(bytes.size(), size_t{32}));
    return bytes;
  }

  GgufBuilder& key(const std::string& name, uint32_t type, const std::string& value) {
    ++keys_;
    metadata_ += text(name) + bytes_of(type) + value;
    return *this;
  }

  GgufBuilder& tensor(const std::string& name, const Shape& shape, uint32_t type, int64_t record_values,
                      const std::string& record) {
    ++tensors_;
    table_ += text("blk.0." + name) + bytes_of(static_cast<uint32_t>(shape.size()));
    int64_t values = 1;
    for (const int64_t side : std::views::reverse(shape)) {
      table_ += bytes_of(side);
      values *= side;
    }
    table_ += bytes_of(type) + bytes_of(uint64_t{data_.size()});
    for (; values > 0; values -= record_values) data_ += record;
    data_ = padded(data_);
    return *this;
  }

  std::string architecture_;
  uint64_t keys_ = 0;
  uint64_t tensors_ = 0;
  std::string metadata_;
  std::string table_;
  std::string data_;
};

}  // namespace

std::vector<std::string> json_seeds() {
  return {config("llama", declared(Dialect::kCompressedTensors, Format::kNvfp4).section),
          "\xEF\xBB\xBF{\r\n\"a\": [Infinity, -Infinity, NaN, true, false, null, {}, []]\r\n}",
          R"([0, -0.0, 1e-5, 2.5E+300, 4.9e-324, 9223372036854775807, 18446744073709551616, 0.1234567890123456789012])",
          R"({"é\u00e9\ud83d\ude00": "\"\\\/\b\f\n\r\t\u0000"})"};
}

std::vector<std::string> safetensors_seeds() {
  const auto with_metadata = [](std::string_view key, std::string_view text, const std::string& lines) {
    const Json metadata = Json::Object{{std::string(key), text}};
    return shard_from_listing(lines).insert(kMeasuredHeader.size() + 1, "\"__metadata__\":" + metadata.dump() + ",");
  };
  return {
      with_metadata(kEmbeddedConfigKey, config("llama"), mlp("", spelled(kSpellings[0], Format::kMxfp4))),
      with_metadata("a.weight", R"({"_type": "NVFP4Tensor", "_data": {"block_size": 16}, "_tensor_data_names": []})",
                    "a._weight_qdata U8 22222222 2 8\na._weight_scale F8_E4M3 38383838 32 16\n"),
      shard_from_listing(plain("weight", {1, kWidth}) + "empty F32 0 0 3\nscalar I64 1\nodd NEW_TYPE 0 5\n"),
      shard_from_listing(spelled(kSpellings[1], Format::kNvfp4)("a.weight", {2, 16})),
      shard_from_listing(spelled(kSpellings[2], Format::kMxfp4)("a_proj", {2, 1, kWidth})),
      shard_from_listing("a.weight F8_E4M3 38383838 1 32\na.scale F8_E8M0 7f 1 1\n")};
}

std::vector<std::string> gguf_seeds() {
  GgufBuilder stacked("gpt-oss");
  stacked.option("expert_count", 2).option("expert_used_count", 1).count("general.alignment", 32);
  stacked.floats("ffn_gate_inp.weight", {2, kWidth}).floats("ffn_gate_inp.bias", {2});
  GgufBuilder shared("deepseek2");
  shared.option("expert_used_count", 1).option("expert_gating_func", 2).option("expert_shared_count", 1);
  shared.floats("ffn_gate_inp.weight", {1, kWidth}).floats("exp_probs_b.bias", {1});
  shared.fp4(Format::kMxfp4, "ffn_gate_up_exps.weight", {1, 2 * kWidth, kWidth});
  shared.fp4(Format::kMxfp4, "ffn_down_exps.weight", {1, kWidth, kWidth});
  GgufBuilder dense("llama");
  for (const std::string part : {"ffn_gate", "ffn_up", "ffn_down"}) {
    stacked.fp4(Format::kMxfp4, part + "_exps.weight", {2, kWidth, kWidth}).floats(part + "_exps.bias", {2, kWidth});
    shared.fp4(Format::kMxfp4, part + "_shexp.weight", {kWidth, kWidth});
    dense.fp4(Format::kNvfp4, part + ".weight", {64, 64}).floats(part + ".scale", {1});
  }
  const auto part = [](uint32_t index) {
    return GgufBuilder("qwen3").count("split.no", index).count("split.count", 2).count("split.tensors.count", 3);
  };
  const std::string split = part(0).fp4(Format::kNvfp4, "a.weight", {2, 1, 64}).q8("b.weight", {1, kWidth}).file() +
                            part(1).floats("a.scale", {2}).file();
  return {stacked.file(), shared.file(), dense.file(), split};
}

std::vector<std::string> model_seeds() {
  const Speller modelopt_nvfp4 = spelled(kSpellings[1], Format::kNvfp4);
  const Speller modelopt_mxfp4 = spelled(kSpellings[1], Format::kMxfp4);
  const Json quark = Json::parse(R"({"quant_method": "quark", "global_quant_config":
      {"weight": {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}}})",
                                 "quark");
  const Json::Object groups{{"n_group", 1}, {"topk_group", 1}, {"routed_scaling_factor", 2.5}, {"n_shared_experts", 1}};
  std::vector<std::string> seeds{
      folder(config("gpt_oss", Json::Object{{"quant_method", "mxfp4"}}, {{"swiglu_limit", 7.0}}),
             gpt_oss(spelled(kSpellings[2], Format::kMxfp4))),
      folder(config("granitemoe"), granite(plain) + plain("embed.weight", {1, kWidth})),
      folder(config("granitemoe", {}, {{"text_config", Json::Object{{"num_local_experts", 2}}}}),
             granite(spelled(kSpellings[0], Format::kNvfp4))),
      folder(config("llama", quark), mlp("1.mlp.", modelopt_mxfp4)),
      folder(config("llama", {}, {{"torch_dtype", "bfloat16"}}), mlp("1.mlp.", plain)),
      folder(config("deepseek_v3", {}, groups),
             mlp("ffn.experts.0.", modelopt_mxfp4) + mlp("ffn.shared_experts.", modelopt_mxfp4) +
                 plain("ffn.gate.weight", {1, kWidth}) + plain("ffn.gate.e_score_correction_bias", {1})),
      folder(
          config("deepseek_v4", Json::Object{{"quant_method", "fp8"}}, {{"expert_dtype", "fp4"}}),
          "a.weight I8 22222222 2 16\na.scale F8_E8M0 7f7f 2 1\nb.weight F8_E4M3 38383838 2 160\nb.scale U8 7f7f 1 2"),
      // ModelOpt's gpt-oss, which is transposed.
      folder(config("gpt_oss"),
             "a_proj U8 22222222 2 8 3\na_proj_weight_scale F8_E4M3 38383838 2 1 3\n"
             "a_proj_weight_scale_2 F32 3f800000\na_proj_input_scale F32 3f800000"),
      fmt::format("> config.json\n{}\n> hf_quant_config.json\n{}\n> model.safetensors.index.json\n{}\n"
                  "> a.safetensors\n{}> b.safetensors\n{}",
                  config("mixtral"), declared(Dialect::kModelOpt, Format::kNvfp4).modelopt.dump(),
                  R"({"weight_map": {"gate.weight": "a.safetensors", "experts.0.w1.weight": "./b.safetensors"}})",
                  plain("gate.weight", {1, kWidth}), mlp("experts.0.", modelopt_nvfp4, {"w1", "w3", "w2"})),
      fmt::format("> config.json\n{}\n> m-1-of-2.safetensors\n{}> m-2-of-2.safetensors\n{}", config("llama"),
                  mlp("0.mlp.", modelopt_nvfp4), mlp("1.mlp.", modelopt_mxfp4)),
  };
  for (const Dialect dialect : {Dialect::kModelOpt, Dialect::kCompressedTensors}) {
    for (const Format format : {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3}) {
      const Speller spell = spelled(spelling_for(dialect, format), format);
      seeds.push_back(folder(config("qwen3_moe", declared(dialect, format).section),
                             mlp("mlp.experts.0.", spell) + plain("mlp.gate.weight", {1, kWidth})));
    }
  }
  return seeds;
}

}  // namespace blockscale::fuzz
