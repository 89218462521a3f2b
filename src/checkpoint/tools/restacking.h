// Joins experts that are stored one by one into the stacks that transformers reads for some families.
#pragma once

#include <string_view>
#include <unordered_set>
#include <vector>

#include "checkpoint/model/loaders.h"
#include "checkpoint/tools/model_writer.h"

namespace blockscale {

// `experts` names the module that holds them. Adds the tensors that the pieces stand for to `replaced`.
std::vector<Piece> restack(const Checkpoint& checkpoint, std::string_view experts, const StackLayout& layout,
                           DType dtype, std::unordered_set<const Tensor*>& replaced);

}  // namespace blockscale
