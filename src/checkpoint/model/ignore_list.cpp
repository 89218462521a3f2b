#include "checkpoint/model/ignore_list.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/text.h"
#include "checkpoint/model/layer_names.h"
#include "checkpoint/model/module_names.h"

namespace blockscale {
namespace {

// What some families call the head that is tied to their embedding.
constexpr auto kOtherHeads =
    std::to_array<std::string_view>({"decoder", "head", "output", "output_projection", "proj_out", "vocab_projector",
                                     "pred_layer.proj", "lm_loss", "ctc_head"});

// "layers.3" for "model.layers.3.mlp.up_proj".
std::string layer_label(const NumberedPart& layer) {
  return fmt::format("{}.{}", own_name(layer.before), layer.number);
}

class IgnoreList {
 public:
  IgnoreList(const Config& config, std::span<const Module> modules, Dialect dialect) : dialect_(dialect) {
    for (const Module& module : modules) {
      if (!module.is_quantized()) continue;
      note_quantized(module.name, module.kind);
      for (const std::string& alias : module.aliases) note_quantized(alias, module.kind);
    }
    for (const Module& module : modules) {
      if (module.is_quantized()) continue;
      add(module.name, module.kind);
      for (const std::string& alias : module.aliases) add(alias, module.kind);
    }
    // A head that is tied to the embedding has no tensor, but is a linear layer once loaded.
    if (!endings_.contains("lm_head")) add("lm_head", ModuleKind::kLinear);
    if (dialect != Dialect::kCompressedTensors) return;
    const auto is_head = [](const Module& module) { return own_name(module.name) == "lm_head"; };
    if (std::ranges::none_of(modules, is_head)) add_tied_heads();
    // transformers has names of its own for the towers, whatever they are called on disk.
    for (const std::string_view word : kTowerWords) {
      if (is_multimodal(config) && !words_.contains(word)) add_tower(word);
    }
  }

  std::vector<std::string> entries() const { return {entries_.begin(), entries_.end()}; }

 private:
  void note_quantized(std::string_view name, ModuleKind kind) {
    for (size_t start = 0; start <= name.size(); start = std::min(name.find('.', start), name.size()) + 1) {
      endings_.insert(name.substr(start));
    }
    for (const std::span<const std::string_view> words :
         {std::span<const std::string_view>(kTowerWords), {kKeptWords}}) {
      for (const std::string_view word : words) {
        if (name.find(word) != std::string_view::npos) words_.insert(word);
      }
    }
    const std::optional<NumberedPart> layer = layer_part(name);
    const auto note_own_name = [&](std::string_view own) {
      endings_.insert(own);
      if (layer) in_layers_.emplace(layer->number, own);
    };
    note_own_name(own_name(name));
    if (kind != ModuleKind::kExperts) return;
    for (const ExpertNames& names : kExpertNames) std::ranges::for_each(names, note_own_name);
  }

  std::optional<std::string_view> free_word(std::string_view name, std::span<const std::string_view> words) const {
    const std::optional<std::string_view> word = word_in(name, words);
    return word && !words_.contains(*word) ? word : std::nullopt;
  }

  // The shortest ending of whole parts that no quantized module has.
  std::string_view free_ending(std::string_view name) const {
    std::string_view rest = parent_name(name);
    while (!rest.empty() && endings_.contains(name.substr(rest.size() + 1))) rest = parent_name(rest);
    return name.substr(rest.empty() ? 0 : rest.size() + 1);
  }

  void add(std::string_view name, ModuleKind kind) {
    entries_.emplace(name);
    if (dialect_ == Dialect::kCompressedTensors) add_regex(name, kind);
    if (dialect_ == Dialect::kModelOpt) add_wildcard(name, kind);
  }

  // The word must come before any layer's number, since engines give it to some parts of a language model's layers.
  void add_tower(std::string_view word) { entries_.insert(fmt::format(R"(re:\D*{}.*)", word)); }

  void add_tied_heads() {
    std::vector<std::string> endings;
    for (const std::string_view ending : kOtherHeads) {
      if (!endings_.contains(ending)) endings.push_back(regex_escaped(ending));
    }
    if (!endings.empty()) entries_.insert(fmt::format(R"(re:(.*\.)?({})$)", fmt::join(endings, "|")));
  }

  // Loaders move modules under new parents and rename those between, but seldom change a layer's number or a
  // module's own name.
  void add_regex(std::string_view name, ModuleKind kind) {
    if (const auto tower = free_word(name.substr(0, name.find_first_of("0123456789")), kTowerWords)) {
      add_tower(*tower);
      return;
    }
    if (const std::optional<std::string_view> word = free_word(name, kKeptWords)) {
      entries_.insert(fmt::format("re:.*{}.*", *word));
      return;
    }
    const std::string_view own = own_name(name);
    const std::string_view tail = kind == ModuleKind::kExperts ? R"((\..*)?$)" : "$";
    const std::optional<NumberedPart> layer = layer_part(name);
    std::string ending = regex_escaped(free_ending(name));
    if (endings_.contains(own) && layer && !layer->after.empty() && !in_layers_.contains({layer->number, own})) {
      ending = fmt::format(R"({}\.(.*\.)?{})", regex_escaped(layer_label(*layer)), regex_escaped(own));
    }
    // transformers calls some families' gate a router, and makes it a linear layer.
    if (ending == "gate" && !endings_.contains("router")) ending = "(gate|router)";
    entries_.insert(fmt::format(R"(re:(.*\.)?{}{})", ending, tail));
  }

  // Only engines read this dialect. They rename the towers' modules, and what comes before a multimodal model's layers.
  void add_wildcard(std::string_view name, ModuleKind kind) {
    if (kind == ModuleKind::kExperts) entries_.insert(fmt::format("{}.*", name));
    if (const std::optional<std::string_view> word = free_word(name, kTowerWords)) {
      const std::vector<std::string_view> parts = split(name, '.');
      entries_.insert(fmt::format("*{}*", *std::ranges::find_if(parts, [&](std::string_view part) {
                                    return part.find(*word) != std::string_view::npos;
                                  })));
      return;
    }
    const std::optional<NumberedPart> layer = layer_part(name);
    if (!layer || layer->after.empty() || name.find("language_model") == std::string_view::npos) return;
    const std::string ending = fmt::format("{}.{}", layer_label(*layer), layer->after);
    if (!endings_.contains(ending)) entries_.insert("*." + ending);
  }

  Dialect dialect_;
  // These three describe the quantized modules, and view their names.
  std::set<std::string_view> endings_;
  std::set<std::string_view> words_;
  std::set<std::pair<int64_t, std::string_view>> in_layers_;
  std::set<std::string> entries_;
};

}  // namespace

std::vector<std::string> ignore_list(const Config& config, std::span<const Module> modules, Dialect dialect) {
  return IgnoreList(config, modules, dialect).entries();
}

}  // namespace blockscale
