// blockscale verify: a checkpoint's faults, each layer against the reference, and the error against its original.
#include "cli/commands/verify.h"

#include <algorithm>
#include <span>

#include "checkpoint/tools/comparison.h"
#include "cli/commands/device_choice.h"
#include "cli/report/progress.h"
#include "harness/layer_check.h"

namespace blockscale::cli {
namespace {

// How many lines a list gets as text. JSON has them all.
constexpr size_t kLinesShown = 10;

struct LayerResult {
  int64_t number = 0;
  std::optional<LayerCheck> check;  // Empty if it was not run.
};

struct Report {
  Findings findings;
  int64_t weights = 0;
  std::vector<LayerResult> layers;
  std::optional<Comparison> comparison;

  bool ok() const { return findings.faults.all().empty(); }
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

std::optional<LayerCheck> run_layer(const VerifyOptions& options, const Checkpoint& checkpoint, const LayerName& name,
                                    const Audit& audit, Findings& findings) {
  std::optional<Layer> layer;
  findings.attempt([&] {
    if (common_format(checkpoint.layer_tensors(name)) && !audit.has_damage_under(name.prefix)) {
      layer = load(checkpoint, name.number, findings);
    }
  });
  if (!layer) return std::nullopt;

  LayerCheck check = check_every_expert(*layer, choose_device(options.device, layer->desc));
  for (const Tensor* tensor : checkpoint.shards().starting_with(name.prefix)) MappedFile::release(tensor->bytes);
  if (!check.is_finite) {
    findings.faults.add(
        fmt::format("{}: layer {} gives NaN or infinity for ordinary input", options.checkpoint, name.number));
  } else if (!check.matches) {
    findings.faults.add(fmt::format("{}: layer {} does not match the reference on {}: relative error {:.1e}",
                                    options.checkpoint, name.number, check.device, check.rel_error));
  }
  return check;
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
  Progress progress("running");
  for (const LayerName& name : checkpoint->layers()) {
    progress.update(std::ssize(report.layers), std::ssize(checkpoint->layers()));
    report.layers.push_back({name.number, run_layer(options, *checkpoint, name, values, findings)});
  }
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
  for (const auto& [number, check] : report.layers) {
    layers.emplace_back(Json::Object{{"layer", number},
                                     {"device", check ? Json(check->device) : Json()},
                                     {"rel_error", check ? Json(check->rel_error) : Json()},
                                     {"ok", check ? Json(check->matches && check->is_finite) : Json()}});
  }
  return Json::Object{{"ok", report.ok()},
                      {"faults", as_json(report.findings.faults)},
                      {"warnings", as_json(report.findings.warnings)},
                      {"weights", report.weights},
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
  for (const auto& [number, check] : layers) {
    if (!check) continue;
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
  if (report.comparison) print_comparison(*report.comparison);
  print_list("warning", report.findings.warnings.all(), std::identity{});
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
  fmt::print(stderr, "blockscale: {}{}\n",
             faults.size() > 1 ? fmt::format("{} faults; the first: ", faults.size()) : "", printable(faults.front()));
  return kFailed;
}

}  // namespace blockscale::cli
