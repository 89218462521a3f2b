// blockscale run: one layer of a checkpoint or a seeded model, checked, and timed beside its floor.
#include "cli/commands/run.h"

#include <array>

#include "base/atomic_file.h"
#include "base/text.h"
#include "checkpoint/files/safetensors.h"
#include "checkpoint/model/checkpoint.h"
#include "checkpoint/tools/output_check.h"
#include "cli/commands/device_choice.h"
#include "cli/commands/layer_input.h"
#include "harness/layer_run.h"
#include "harness/seeded_weights.h"
#include "harness/this_build.h"

namespace blockscale::cli {
namespace {

constexpr int64_t kDefaultTokens = 16;

struct Report {
  const RunOptions& options;
  const Layer& layer;
  const MoeDesc& desc;
  const Device& device;
  const LayerRun& layer_run;
  std::string_view kernel;
  int64_t packed_bytes;
  Floor floor;
  double us;

  bool wrote_output() const { return options.output && layer_run.matches(); }
  int64_t weight_bytes() const {
    int64_t bytes = 0;
    for (const Expert& expert : layer.experts) bytes += source_bytes(expert);
    return bytes;
  }
};

Json as_json(const Report& report) {
  const MoeShape& shape = report.desc.shape;
  const LayerRun& layer_run = report.layer_run;
  const std::optional<std::string>& model = report.options.model;
  return Json::Object{{"model", model ? Json(*model) : Json()},
                      {"layer", model ? Json() : Json(report.layer.number)},
                      {"format", name_of(report.desc.format)},
                      {"experts", shape.experts},
                      {"top_k", shape.top_k},
                      {"hidden", shape.hidden},
                      {"intermediate", shape.intermediate},
                      {"shared_intermediate", shape.shared_intermediate},
                      {"activation_function", name_of(report.desc.activation.function)},
                      {"experts_alone", !report.layer.why_experts_alone.empty()},
                      {"weight_bytes", report.weight_bytes()},
                      {"packed_bytes", report.packed_bytes},
                      {"ignored", Json::Array(report.layer.ignored.begin(), report.layer.ignored.end())},
                      {"defaults", Json::Array(report.layer.defaults.begin(), report.layer.defaults.end())},
                      {"tokens", layer_run.output().tokens},
                      {"activations", name_of(report.desc.dtype, report.desc.input_quant)},
                      {"experts_in_use", static_cast<int64_t>(layer_run.routed_experts_in_use())},
                      {"device", report.device.name},
                      {"kernel", report.kernel},
                      {"us", report.us},
                      {"floor_us", report.floor.us()},
                      {"checked_tokens", layer_run.reference().tokens().size()},
                      {"rel_error", layer_run.rel_error()},
                      {"tolerance", layer_run.reference().tolerance()},
                      {"ok", layer_run.matches()}};
}

void print_text(const Report& report) {
  const auto& [options, layer, desc, device, layer_run, kernel, packed_bytes, floor, us] = report;
  const MoeShape& shape = desc.shape;
  fmt::print("layer    {}\n", options.model ? *options.model + ", with seeded weights"
                                            : fmt::format("{} of {}", layer.number, printable(*options.checkpoint)));
  fmt::print("shape    {} expert{}, top-{}, hidden {}, intermediate {}{}\n", shape.experts,
             shape.experts == 1 ? "" : "s", shape.top_k, shape.hidden, shape.intermediate,
             shape.shared_intermediate > 0 ? fmt::format(", shared {}", shape.shared_intermediate) : "");
  if (!layer.why_experts_alone.empty())
    fmt::print("part     the routed experts alone, since {}\n", layer.why_experts_alone);
  fmt::print("weights  {}, {}; packed, {}\n", name_of(desc.format), human_bytes(report.weight_bytes()),
             human_bytes(packed_bytes));
  for (const std::string& option : layer.defaults) fmt::print("default  {}, since no config says\n", option);
  if (!layer.ignored.empty()) {
    fmt::print("ignored  {} of the layer's tensors, such as {}\n", layer.ignored.size(),
               printable(layer.ignored.front()));
  }
  fmt::print("input    {} x {} {}{}; experts in use: {}\n", layer_run.output().tokens, shape.hidden,
             name_of(desc.dtype), options.input ? "" : ", seeded", layer_run.routed_experts_in_use());
  fmt::print("device   {}{}\n", device.name, device.is_cpu() ? fmt::format("; threads: {}", device.cores) : "");
  fmt::print("kernel   {}\n", kernel);
  if (floor.us() > 0) {
    fmt::print("time     {:.1f} us, {:.2f} x the floor of {:.1f} us (reading {:.1f}, arithmetic {:.1f})\n", us,
               us / floor.us(), floor.us(), floor.read_us, floor.multiply_us);
  }
  fmt::print("check    {}: relative error {:.1e} against float64 on {} of the tokens, tolerance {:.0e}\n",
             layer_run.matches() ? "passed" : "FAILED", layer_run.rel_error(), layer_run.reference().tokens().size(),
             layer_run.reference().tolerance());
  if (report.wrote_output()) fmt::print("output   {}\n", printable(*options.output));
}

ExitStatus run_layer(const RunOptions& options, const Layer& layer) {
  const LayerInput input = options.input ? read_layer_input(*options.input, layer, options.tokens)
                                         : seeded_layer_input(layer, options.tokens.value_or(kDefaultTokens));
  const HiddenStates& states = input.states;
  // Opened first, so that a path that cannot be written costs no work.
  std::optional<SafetensorsWriter> writer;
  if (options.output) {
    if (options.input) refuse_same_file(*options.input, *options.output);
    const TensorSpec spec{"output", std::string(dtype_name(states.dtype)), {states.tokens, states.hidden}};
    writer.emplace(*options.output, std::array{spec});
  }

  MoeDesc desc = layer.desc.with_input(states.dtype, options.input_quant);
  desc.shape.top_k = input.routing.top_k;
  const Device device = choose_device(options.device, desc);
  const MoePlan plan(device, desc);
  WeightCopies copies;
  copies.push_back(plan.pack(layer.experts));

  const std::unique_ptr<Timer> timer = make_timer(device, desc.dtype, desc.input_quant);
  LayerRun layer_run(layer, device, *timer, states, {input.routing}, options.input_quant);
  layer_run.run(plan, copies.front());
  const Floor floor = layer_run.measure_floor(copies, probe_for(plan.problem_at(states.tokens), device));
  const double us = layer_run.time(plan, copies).median_us;
  const std::string_view kernel = plan.kernel_for(copies.front(), states.tokens).name;
  const Report report{options, layer, desc, device, layer_run, kernel, copies.front().bytes, floor, us};

  if (report.wrote_output()) {
    writer->append(0, layer_run.output().values.data(), layer_run.output().values.bytes());
    writer->commit();
  }
  if (options.json) {
    print_json(as_json(report));
  } else {
    print_text(report);
  }
  if (layer_run.matches()) return kDone;
  fmt::print(stderr, "blockscale: {} does not match the reference: relative error {:.1e}, tolerance {:.0e}{}\n", kernel,
             layer_run.rel_error(), layer_run.reference().tolerance(), options.output ? "; no output was written" : "");
  return kFailed;
}

}  // namespace

ExitStatus run(const RunOptions& options) {
  if (options.model) return run_layer(options, seeded_layer(find_preset(*options.model)));
  if (options.input_quant == InputQuant::kNvfp4Static) {
    fail(Status::kUnsupported,
         "run does not read a checkpoint's input scales, which nvfp4-static needs; use --activations=nvfp4, or Python");
  }
  const Checkpoint checkpoint(*options.checkpoint);
  if (options.output) refuse_as_output(checkpoint.shards(), *options.output);
  const bool needs_router = !options.input || SafetensorsFile(*options.input).find("topk_ids") == nullptr;
  return run_layer(options, checkpoint.load_layer(options.layer, needs_router, options.hidden_act));
}

}  // namespace blockscale::cli
