// Joins experts into the stacks that transformers reads for some families.
#pragma once

#include <vector>

#include "checkpoint/tools/model_writer.h"

namespace blockscale {

// In the layout that the set wants, and named after the layer's `prefix`.
std::vector<Piece> restack(const ExpertSet& set, const std::string& prefix, DType dtype);

}  // namespace blockscale
