// blockscale dequantize: a block-scaled model to one of plain floats.
#include "cli/commands/dequantize.h"

#include "checkpoint/tools/dequantize_model.h"

namespace blockscale::cli {

ExitStatus dequantize(const DequantizeOptions& options) {
  const Checkpoint source(options.input);
  const auto [model, weights, copied] = dequantize_model(source, options.dtype);
  const std::string dtype(name_of(options.dtype));
  write_and_report(options, source, {model, dtype, weights, copied, [&] { return Json::Object{{"dtype", dtype}}; }});
  return kDone;
}

}  // namespace blockscale::cli
