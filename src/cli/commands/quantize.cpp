// blockscale quantize: a model of plain floats to a block-scaled one.
#include "cli/commands/quantize.h"

#include "checkpoint/tools/quantize_model.h"

namespace blockscale::cli {

ExitStatus quantize(const QuantizeOptions& options) {
  const Checkpoint source(options.input);
  SearchErrors errors;
  const QuantizedModel result =
      quantize_model(source, {options.format, options.dialect, options.search_scales ? &errors : nullptr,
                              options.ignore, options.experts_only});
  const std::vector<std::string>& skipped = result.skipped;
  const auto details = [&] {
    const Json search =
        Json::Object{{"rel_error", errors.after.relative()}, {"absmax_rel_error", errors.before.relative()}};
    return Json::Object{{"format", name_of(options.format)},
                        {"dialect", name_of(result.dialect)},
                        {"skipped", Json::Array(skipped.begin(), skipped.end())},
                        {"note", result.note ? Json(*result.note) : Json()},
                        {"search", options.search_scales ? search : Json()}};
  };
  const std::string target = fmt::format("{} ({})", name_of(options.format), name_of(result.dialect));
  write_and_report(options, source, {result.model, target, result.weights, result.copied, details});
  if (!options.json && options.search_scales) {
    const double before = errors.before.relative();
    const double after = errors.after.relative();
    fmt::print("search     relative error {:.4f}, {:.1f}% below absmax's {:.4f}\n", after,
               before > 0 ? 100 * (1 - after / before) : 0, before);
  }
  if (!options.json && !skipped.empty()) {
    fmt::print("skipped    {} weights whose K is no multiple of {}, such as {}\n", skipped.size(),
               block_size(options.format), printable(skipped.front()));
  }
  if (!options.json && result.note) fmt::print("note       {}\n", *result.note);
  std::fflush(stdout);
  if (result.warning) fmt::print(stderr, "blockscale: warning: {}\n", *result.warning);
  for (const std::string& module : result.skipped_experts) {
    fmt::print(stderr, "blockscale: warning: '{}' is not quantized, since {} needs each K to be a multiple of {}\n",
               printable(module), name_of(options.format), block_size(options.format));
  }
  return kDone;
}

}  // namespace blockscale::cli
