// Writes a model that is made from another, a piece at a time, so that memory does not grow with the model.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/model/checkpoint.h"

namespace blockscale {

// Adds bytes to the end of one of a piece's tensors.
using Append = std::function<void(size_t tensor, const void* data, int64_t bytes)>;

using MakePiece = std::function<void(const Append&)>;

// Tensors that are made together, and so share a shard. A model may have a million, so they are described on demand.
struct Piece {
  ListTensors list;
  MakePiece make;
};

Piece piece_of(TensorSpec tensor, MakePiece make);
Piece copy_of(const Tensor& tensor);

struct NewModel {
  std::vector<Piece> pieces;
  Json config;           // Null for none.
  Json modelopt_config;  // Null for none.
};

struct Destination {
  // One file, with the config inside it, if it ends in .safetensors. Otherwise a folder, which also gets the source
  // folder's other files and subfolders, such as the tokenizer's.
  std::filesystem::path path;
  int64_t shard_bytes = 5'000'000'000;
  std::function<void(int64_t done_bytes, int64_t total_bytes)> on_progress;
};

struct WrittenModel {
  int64_t tensor_bytes = 0;
  std::vector<std::string> left_out;  // As in OtherFiles.
};

// The output appears whole or not at all, also if `on_progress` throws.
WrittenModel write_model(const Checkpoint& source, const NewModel& model, const Destination& destination);

}  // namespace blockscale
