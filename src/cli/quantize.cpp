// blockscale quantize: a model of plain floats to a block-scaled one.
#include "cli/quantize.h"

#include "checkpoint/quantize_model.h"

namespace blockscale::cli {

ExitStatus quantize(const QuantizeOptions& options) {
  const Checkpoint source(options.input);
  const auto [model, weights, copied, skipped] = quantize_model(source, options.format, options.dialect);
  write_and_report(options, source,
                   {model,
                    fmt::format("{} ({})", name_of(options.format), name_of(options.dialect)),
                    weights,
                    copied,
                    {{"format", name_of(options.format)},
                     {"dialect", name_of(options.dialect)},
                     {"skipped", Json::Array(skipped.begin(), skipped.end())}}});
  if (!options.json && !skipped.empty()) {
    fmt::print("skipped    {} weights whose K is no multiple of {}, such as {}\n", skipped.size(),
               block_size(options.format), printable(skipped.front()));
  }
  return kDone;
}

}  // namespace blockscale::cli
