// blockscale verify: a checkpoint's faults, each layer against the reference, and the error against its original.
#include "cli/commands/verify.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <span>

#include "checkpoint/model/module_names.h"
#include "checkpoint/model/module_rules.h"
#include "checkpoint/tools/comparison.h"
#include "cli/commands/device_choice.h"
#include "cli/commands/gemm_check.h"
#include "cli/report/progress.h"
#include "harness/layer_check.h"

namespace blockscale::cli {
namespace {

// How many lines a list gets as text. JSON has them all.
constexpr size_t kLinesShown = 10;

struct LayerResult {
  int64_t number = 0;
  std::optional<LayerCheck> check;  // Empty if it was not run.
  bool as_gemms = false;            // It could not be run whole, so each of its matrices was.
};

struct Report {
  Findings findings;
  int64_t weights = 0;
  std::vector<LayerResult> layers;
  int64_t gemm_weights = 0;  // Those that are in no layer that was run whole.
  std::optional<LayerCheck> gemms;
  std::optional<Comparison> comparison;

  bool ok() const { return findings.faults.all().empty() && findings.unchecked.all().empty(); }
};

OnProgress shown_on(Progress& progress) {
  return [&progress](int64_t done, int64_t total) { progress.update(done, total); };
}

// The experts can be checked even if we cannot route as the model does.
Layer load(const Checkpoint& checkpoint, int64_t number, Findings& findings) {
  std::optional<Layer> layer;
  findings.attempt([&] { layer = checkpoint.load_layer(number); });
  return layer ? std::move(*layer) : checkpoint.load_layer(number, /*with_router=*/false);
}

void judge(const VerifyOptions& options, std::string_view what, const LayerCheck& check, Findings& findings) {
  if (!check.is_finite) {
    findings.faults.add(fmt::format("{}: {} gives NaN or infinity for ordinary input", options.checkpoint, what));
  } else if (!check.matches) {
    findings.faults.add(fmt::format("{}: {} does not match the reference on {}: relative error {:.1e}",
                                    options.checkpoint, what, check.device, check.rel_error));
  }
}

std::optional<LayerCheck> run_layer(const VerifyOptions& options, const Checkpoint& checkpoint, const LayerName& name,
                                    const Audit& audit, Findings& findings, std::set<std::string>& weights_run) {
  std::optional<Layer> layer;
  findings.attempt([&] {
    const LayerTensors tensors = checkpoint.layer_tensors(name);
    if (!common_format(tensors) || audit.has_damage_under(name.prefix)) return;
    layer = load(checkpoint, name.number, findings);
    for (const Projection& projection : tensors.experts | std::views::join) weights_run.insert(projection.weight.name);
  });
  if (!layer) return std::nullopt;

  LayerCheck check = check_every_expert(*layer, choose_device(options.device, layer->desc));
  for (const Tensor* tensor : checkpoint.shards().starting_with(name.prefix)) MappedFile::release(tensor->bytes);
  judge(options, fmt::format("layer {}", name.number), check, findings);
  return check;
}

// Runs each feed-forward layer whole if it can, and every other sound weight as a GEMM.
void run_weights(const VerifyOptions& options, const Checkpoint& checkpoint, const Audit& audit, Report& report) {
  Findings& findings = report.findings;
  Progress progress("running");
  const std::vector<std::string>& names = audit.sound;
  std::set<std::string> weights_run;
  std::vector<std::optional<size_t>> layer_of(names.size());
  std::map<int64_t, size_t> by_number;
  for (const LayerName& name : checkpoint.layers()) {
    const size_t faults = findings.faults.all().size();
    LayerResult layer{name.number, run_layer(options, checkpoint, name, audit, findings, weights_run)};
    layer.as_gemms = !layer.check && findings.faults.all().size() == faults && !audit.has_damage_under(name.prefix);
    for (size_t i = std::ranges::lower_bound(names, name.prefix) - names.begin();
         i < names.size() && names[i].starts_with(name.prefix); ++i) {
      layer_of[i] = report.layers.size();
    }
    by_number[name.number] = report.layers.size();
    report.layers.push_back(std::move(layer));
    progress.update(std::ssize(weights_run), std::ssize(names));
  }

  int64_t done = std::ssize(weights_run);
  const size_t feed_forward_layers = report.layers.size();
  for (size_t i = 0; i < names.size(); ++i) {
    if (weights_run.contains(names[i])) continue;
    const std::optional<LayerCheck> check = check_as_gemms(checkpoint.weight(names[i]), options.device);
    progress.update(++done, std::ssize(names));
    if (!check) continue;
    judge(options, fmt::format("'{}'", names[i]), *check, findings);
    ++report.gemm_weights;
    add_to(report.gemms, *check);
    // A layer in which we found no feed-forward part is listed too.
    const std::optional<NumberedPart> part = layer_part(names[i]);
    if (!layer_of[i] && part && !word_in(names[i], kTowerWords)) {
      const auto [entry, is_new] = by_number.emplace(part->number, report.layers.size());
      if (is_new) report.layers.push_back({.number = part->number, .as_gemms = true});
      if (entry->second >= feed_forward_layers) layer_of[i] = entry->second;
    }
    if (layer_of[i] && report.layers[*layer_of[i]].as_gemms) add_to(report.layers[*layer_of[i]].check, *check);
  }
  std::ranges::stable_sort(report.layers, {}, &LayerResult::number);
}

Report examine(const VerifyOptions& options) {
  Report report;
  Findings& findings = report.findings;
  std::optional<Checkpoint> original;
  if (options.against) original.emplace(*options.against);
  std::optional<Checkpoint> checkpoint;
  try {
    checkpoint.emplace(options.checkpoint);
  } catch (const Error& error) {
    if (error.status() != Status::kBadFile) throw;
    findings.faults.add(error.what());
    return report;
  }

  const Audit values = [&] {
    Progress progress("reading");
    return audit(*checkpoint, findings, shown_on(progress));
  }();
  report.weights = values.weights;
  if (original) {
    Progress progress("comparing");
    report.comparison = compare(*checkpoint, *original, values, findings, shown_on(progress));
  }
  run_weights(options, *checkpoint, values, report);
  return report;
}

Json as_json(const Comparison& comparison) {
  Json::Array layers;
  for (const auto& [number, error] : comparison.layers) {
    layers.emplace_back(Json::Object{{"layer", number}, {"rel_error", error.relative()}});
  }
  Json::Array weights;
  for (const auto& [name, expert, error] : comparison.matrices) {
    weights.emplace_back(
        Json::Object{{"name", name}, {"expert", expert ? Json(*expert) : Json()}, {"rel_error", error.relative()}});
  }
  return Json::Object{
      {"rel_error", comparison.total.relative()}, {"layers", std::move(layers)}, {"weights", std::move(weights)}};
}

Json as_json(const Sentences& sentences) { return Json::Array(sentences.all().begin(), sentences.all().end()); }

Json as_json(const Report& report) {
  Json::Array layers;
  for (const auto& [number, check, as_gemms] : report.layers) {
    layers.emplace_back(Json::Object{{"layer", number},
                                     {"checked_as", check ? Json(as_gemms ? "gemms" : "layer") : Json()},
                                     {"device", check ? Json(check->device) : Json()},
                                     {"rel_error", check ? Json(check->rel_error) : Json()},
                                     {"ok", check ? Json(check->matches && check->is_finite) : Json()}});
  }
  return Json::Object{{"ok", report.ok()},
                      {"faults", as_json(report.findings.faults)},
                      {"warnings", as_json(report.findings.warnings)},
                      {"unchecked", as_json(report.findings.unchecked)},
                      {"weights", report.weights},
                      {"gemms", Json::Object{{"weights", report.gemm_weights},
                                             {"rel_error", report.gemms ? Json(report.gemms->rel_error) : Json()}}},
                      {"layers", std::move(layers)},
                      {"against", report.comparison ? as_json(*report.comparison) : Json()}};
}

void print_row(std::string_view label, std::string_view text) { fmt::print("{:<9} {}\n", label, printable(text)); }

template <class Item, class Describe>
void print_list(std::string_view label, const std::vector<Item>& items, Describe describe) {
  for (const Item& item : std::span(items).first(std::min(items.size(), kLinesShown))) print_row(label, describe(item));
  if (items.size() > kLinesShown)
    print_row("", fmt::format("and {} more, which --json lists", items.size() - kLinesShown));
}

void print_layers(const std::vector<LayerResult>& layers) {
  int64_t run = 0;
  const LayerCheck* worst = nullptr;
  for (const auto& [number, check, as_gemms] : layers) {
    if (!check || as_gemms) continue;
    ++run;
    if (worst == nullptr || check->rel_error > worst->rel_error) worst = &*check;
  }
  std::string text = fmt::format("{} of {} run", run, layers.size());
  if (worst != nullptr) {
    text +=
        fmt::format(" on {}; the largest relative error against float64 is {:.1e}", worst->device, worst->rel_error);
  }
  print_row("layers", text);
}

void print_comparison(const Comparison& comparison) {
  print_row("original", fmt::format("{:.4f}  relative error over all {} matrices; the worst come first",
                                    comparison.total.relative(), comparison.matrices.size()));
  print_list("", comparison.layers, [](const LayerError& layer) {
    return fmt::format("{:.4f}  layer {}", layer.error.relative(), layer.number);
  });
  print_list("", comparison.matrices, [](const MatrixError& matrix) {
    return fmt::format("{:.4f}  {}{}", matrix.error.relative(), matrix.name,
                       matrix.expert ? fmt::format(", expert {}", *matrix.expert) : "");
  });
}

void print_text(const Report& report) {
  print_row("weights", fmt::format("{} read", report.weights));
  print_layers(report.layers);
  if (report.gemms) {
    print_row(
        "gemms",
        fmt::format(
            "{} weights outside the layers that were run, each as a GEMM on {}; the largest relative error is {:.1e}",
            report.gemm_weights, report.gemms->device, report.gemms->rel_error));
  }
  if (report.comparison) print_comparison(*report.comparison);
  print_list("warning", report.findings.warnings.all(), std::identity{});
  print_list("UNCHECKED", report.findings.unchecked.all(), std::identity{});
  print_list("FAULT", report.findings.faults.all(), std::identity{});
  if (!report.ok()) return;
  print_row("result", report.comparison
                          ? "no fault found"
                          : "no fault found; the file has no checksum, so only --against can show changed codes");
}

}  // namespace

ExitStatus verify(const VerifyOptions& options) {
  const Report report = examine(options);
  if (options.json) {
    print_json(as_json(report));
  } else {
    print_text(report);
  }
  if (report.ok()) return kDone;
  const std::vector<std::string>& faults = report.findings.faults.all();
  std::fflush(stdout);
  if (faults.empty()) {
    fmt::print(stderr, "blockscale: no fault found, but some weights were {}\n",
               printable(report.findings.unchecked.all().front()));
  } else {
    fmt::print(stderr, "blockscale: {}{}\n",
               faults.size() > 1 ? fmt::format("{} faults; the first: ", faults.size()) : "",
               printable(faults.front()));
  }
  return kFailed;
}

}  // namespace blockscale::cli
