#include "checkpoint/tools/exclusion_check.h"

#include <fnmatch.h>
#include <regex.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "checkpoint/model/module_names.h"
#include "checkpoint/model/module_rules.h"

namespace blockscale {
namespace {

bool lists(const Exclusions& excluded, const std::string& module) {
  const auto matches = [&](const std::string& pattern) { return fnmatch(pattern.c_str(), module.c_str(), 0) == 0; };
  return excluded.names.contains(module) || std::ranges::any_of(excluded.wildcards, matches);
}

// Python's syntax as POSIX's. Empty for what POSIX lacks, and for counts and back references, which can take for ever.
std::optional<std::string> as_posix(std::string_view pattern) {
  constexpr size_t kLongest = 256;
  if (pattern.size() > kLongest || pattern.find("(?") != std::string_view::npos ||
      pattern.find('{') != std::string_view::npos) {
    return std::nullopt;
  }
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] != '\\' || i + 1 == pattern.size()) {
      result += pattern[i];
    } else if (pattern[++i] == 'd') {
      result += "[0-9]";
    } else if (pattern[i] == 'D') {
      result += "[^0-9]";
    } else if (std::isalnum(static_cast<unsigned char>(pattern[i])) != 0) {
      return std::nullopt;
    } else {
      result += pattern.substr(i - 1, 2);
    }
  }
  return fmt::format("^({})", result);
}

// A pattern that we cannot read may match anything, so it leaves nothing to warn of.
void drop_matches(const std::string& pattern, std::vector<std::string>& modules) {
  const std::optional<std::string> posix = as_posix(pattern);
  regex_t compiled;
  if (!posix || regcomp(&compiled, posix->c_str(), REG_EXTENDED | REG_NOSUB) != 0) {
    modules.clear();
    return;
  }
  std::erase_if(modules,
                [&](const std::string& module) { return regexec(&compiled, module.c_str(), 0, nullptr, 0) == 0; });
  regfree(&compiled);
}

std::vector<std::string> plain_linear_layers(const Checkpoint& checkpoint) {
  const ModuleRules rules(checkpoint.config(), {});
  std::vector<std::string> names;
  for (const Tensor* tensor : checkpoint.shards().tensors()) {
    const std::optional<std::string_view> module = module_of(tensor->name);
    if (!module || tensor->shape.size() != 2 || !tensor->holds_floats() || !layer_part(*module)) continue;
    if (!rules.is_kept(Module{std::string(*module)})) names.emplace_back(*module);
  }
  return names;
}

std::vector<std::string> not_listed(const Exclusions& excluded, std::vector<std::string> modules) {
  // The list may give a module under the prefix that it has in memory.
  std::set<std::pair<int64_t, std::string_view>> in_layers;
  for (const std::string& name : excluded.names) {
    if (const std::optional<NumberedPart> layer = layer_part(name)) in_layers.emplace(layer->number, layer->after);
  }
  std::erase_if(modules, [&](const std::string& module) {
    for (std::string_view name = module; !name.empty(); name = parent_name(name)) {
      const std::optional<NumberedPart> layer = layer_part(name);
      if (lists(excluded, std::string(name)) || (layer && in_layers.contains({layer->number, layer->after})))
        return true;
    }
    return false;
  });
  for (const std::string& pattern : excluded.regexes) {
    if (!modules.empty()) drop_matches(pattern, modules);
  }
  return modules;
}

}  // namespace

void check_not_excluded(const Checkpoint& checkpoint, const Weight& weight) {
  // ModelOpt lists the FP8 layers that it took over from the model as they were.
  if (weight.spelling->dialect == Dialect::kFp8 || weight.spelling->dialect == Dialect::kDeepSeek ||
      weight.format == Format::kFp8)
    return;
  const std::string module = weight.name.substr(0, weight.name.rfind('.'));
  for (const Declaration& declaration : checkpoint.declarations()) {
    if (lists(declaration.excluded, module)) {
      fail_tensor(*weight.elements, "is {}, but {} lists '{}' as not quantized", name_of(*weight.format),
                  declaration.excluded.source, module);
    }
  }
}

void check_plain_layers_excluded(const Checkpoint& checkpoint, Findings& findings) {
  for (const Declaration& declaration : checkpoint.declarations()) {
    if (!declaration.covers_every_linear) continue;
    for (const std::string& module : not_listed(declaration.excluded, plain_linear_layers(checkpoint))) {
      findings.warnings.add(
          fmt::format("'{}' is not quantized, but {} does not list it as such, so engines will take it for quantized",
                      module, declaration.excluded.source));
    }
  }
}

}  // namespace blockscale
