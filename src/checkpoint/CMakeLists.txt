target_sources(blockscale_core PRIVATE
  checkpoint.cpp
  config.cpp
  dialects.cpp
  families.cpp
  impostors.cpp
  json.cpp
  layer_options.cpp
  layer_tensors.cpp
  safetensors.cpp
  shards.cpp
  tensor.cpp
  weight.cpp
)
