target_sources(blockscale_core PRIVATE
  checkpoint.cpp
  config.cpp
  dequantize_model.cpp
  dialects.cpp
  families.cpp
  impostors.cpp
  json.cpp
  layer_options.cpp
  layer_tensors.cpp
  model_writer.cpp
  quantize_model.cpp
  safetensors.cpp
  shards.cpp
  tensor.cpp
  weight.cpp
  weight_quantizer.cpp
)
