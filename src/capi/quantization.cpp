// The rules of quantizing a whole model, for bindings that hold the model themselves.
#include <algorithm>

#include "capi/boundary.h"
#include "checkpoint/model/quantization_config.h"

using namespace blockscale;
using namespace blockscale::capi;

namespace {

Config parse_request(const char* request) { return {Json::parse(&required(request, "request"), "request"), "request"}; }

template <class Values>
auto named(const Config& object, std::string_view key, const Values& values) {
  const std::optional<std::string> name = object.text(key);
  std::string known;
  for (const auto value : values) {
    if (name == name_of(value)) return value;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", name_of(value));
  }
  object.refuse(key, "must be one of " + known, Status::kInvalidArgument);
}

// A missing list is empty.
std::span<const Json> list(const Config& object, std::string_view key) {
  const Json& value = object.find(key);
  if (value.is_null()) return {};
  if (value.array() == nullptr) object.refuse(key, "must be a list");
  return *value.array();
}

Module read_module(const Config& object) {
  const std::optional<std::string> name = object.text("name");
  if (!name) object.refuse("name", "every module needs one");
  const std::optional<std::string> kind = object.text("kind");
  if (kind != "linear" && kind != "experts" && kind != "other") {
    object.refuse("kind", "must be one of linear, experts, other");
  }
  Module module{.name = *name,
                .kind = kind == "linear" ? ModuleKind::kLinear : ModuleKind::kExperts,
                .ignored = object.flag("ignored").value_or(false),
                .stacked = object.flag("stacked").value_or(false),
                .stacked_as_in_memory = object.flag("stacked_as_in_memory").value_or(false),
                .has_tiles = object.flag("has_tiles").value_or(false),
                .converted = object.flag("converted").value_or(false)};
  if (kind == "other") module.kind = ModuleKind::kOther;
  if (object.text("format")) module.format = named(object, "format", kWeightFormats);
  for (const Json& alias : list(object, "aliases")) {
    if (alias.string() == nullptr) object.refuse("aliases", "must hold strings");
    module.aliases.push_back(*alias.string());
  }
  for (const Json& inputs : list(object, "inputs")) {
    if (inputs.integer() == nullptr) object.refuse("inputs", "must hold whole numbers");
    module.inputs.push_back(*inputs.integer());
  }
  return module;
}

std::vector<Module> read_modules(const Config& request) {
  std::vector<Module> modules;
  for (const Json& object : list(request, "modules")) {
    modules.push_back(read_module(Config(object, fmt::format("request: module {}", modules.size()))));
  }
  return modules;
}

Json reason_name(std::optional<Kept> kept) {
  if (!kept) return {};
  switch (*kept) {
    case Kept::kByRule: return "rule";
    case Kept::kByBlock: return "block";
    case Kept::kByDialect: return "dialect";
  }
  return {};
}

Json plan(const Config& request) {
  const Config config(request.find("config"), "config");
  std::vector<Module> modules = read_modules(request);
  std::optional<Dialect> dialect;
  if (request.text("dialect")) dialect = named(request, "dialect", kWrittenDialects);
  const QuantizationPlan planned = plan_quantization(config, modules, named(request, "format", kFormats), dialect);
  const ModuleRules rules(config, modules);
  Json::Array choices;
  for (size_t i = 0; i < modules.size(); ++i) {
    const Module& module = modules[i];
    const bool is_linear = module.kind == ModuleKind::kLinear && !module.inputs.empty();
    choices.emplace_back(
        Json::Object{{"kept", reason_name(planned.kept[i])},
                     {"scale_group", is_linear ? rules.scale_group(module.name, module.inputs[0]) : module.name}});
  }
  return Json::Object{{"dialect", name_of(planned.dialect)}, {"modules", std::move(choices)}};
}

Json declare(const Config& request) {
  const auto [section, modelopt, warning, note] =
      quantization_config(Config(request.find("config"), "config"), read_modules(request),
                          named(request, "dialect", kWrittenDialects), request.flag("named").value_or(false));
  return Json::Object{{"quantization_config", section},
                      {"modelopt_config", modelopt},
                      {"warning", warning ? Json(*warning) : Json()},
                      {"note", note ? Json(*note) : Json()}};
}

blockscale_status respond(const char* request, const char** answer, Json (*function)(const Config&)) {
  return guard([&] {
    thread_local std::string text;
    required(answer, "answer") = nullptr;
    try {
      text = function(parse_request(request)).dump();
    } catch (const Error& error) {
      // The readers of JSON take their text for a file's, but here it is an argument.
      if (error.status() != Status::kBadFile) throw;
      throw Error(Status::kInvalidArgument, error.what());
    }
    *answer = text.c_str();
  });
}

}  // namespace

blockscale_status blockscale_quantization_plan(const char* request, const char** answer) {
  return respond(request, answer, plan);
}

blockscale_status blockscale_quantization_config(const char* request, const char** answer) {
  return respond(request, answer, declare);
}
