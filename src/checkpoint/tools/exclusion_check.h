// Holds a config's list of unquantized modules against the tensors. Engines go by the list, and so misread a module
// about which it is wrong.
#pragma once

#include "checkpoint/model/checkpoint.h"
#include "checkpoint/tools/findings.h"

namespace blockscale {

// Fails if a config lists this quantized weight.
void check_not_excluded(const Checkpoint& checkpoint, const Weight& weight);

// Warns of each plain linear layer that a config does not list.
void check_plain_layers_excluded(const Checkpoint& checkpoint, Findings& findings);

}  // namespace blockscale
