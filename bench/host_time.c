/* An MXFP4 layer without biases, called from a loop in C: from Python, ctypes would add a microsecond to each call.
 * A function that can fail returns NULL, or the library's message. */
#include <blockscale/blockscale.h>
#include <stddef.h>

enum { kBlock = 32 };

static blockscale_plan* plan;
static blockscale_weights* weights;

static const char* message(blockscale_status status) { return status == 0 ? NULL : blockscale_last_error(); }

/* Every `step`-th row of a stack of contiguous matrices, from row `first` of the stack. */
static blockscale_matrix rows_of(uint8_t* codes, uint8_t* scales, int64_t first, int64_t step, int64_t rows,
                                 int64_t cols) {
  return (blockscale_matrix){.size = sizeof(blockscale_matrix),
                             .format = BLOCKSCALE_MXFP4,
                             .rows = rows,
                             .cols = cols,
                             .codes = codes + first * cols / 2,
                             .codes_stride_bytes = step * cols / 2,
                             .scales = scales + first * cols / kBlock,
                             .scales_stride_bytes = step * cols / kBlock};
}

void release(void) {
  blockscale_weights_destroy(weights);
  blockscale_plan_destroy(plan);
  weights = NULL;
  plan = NULL;
}

/* The sources are in host memory. Gate rows are even, and up rows odd. */
const char* pack(int64_t on_gpu, int64_t count, int64_t top_k, int64_t hidden, int64_t width, uint8_t* gate_up_codes,
                 uint8_t* gate_up_scales, uint8_t* down_codes, uint8_t* down_scales) {
  const blockscale_moe_desc desc = {.size = sizeof desc,
                                    .device = on_gpu ? BLOCKSCALE_CUDA(0) : BLOCKSCALE_CPU,
                                    .format = BLOCKSCALE_MXFP4,
                                    .dtype = BLOCKSCALE_BF16,
                                    .experts = count,
                                    .top_k = top_k,
                                    .hidden = hidden,
                                    .intermediate = width};
  const char* const failure = message(blockscale_moe_plan(&desc, &plan));
  if (failure != NULL) return failure;

  blockscale_matrix matrices[count][3];
  blockscale_linear linears[count][3];
  blockscale_expert experts[count];
  for (int64_t e = 0; e < count; ++e) {
    matrices[e][0] = rows_of(gate_up_codes, gate_up_scales, 2 * width * e, 2, width, hidden);
    matrices[e][1] = rows_of(gate_up_codes, gate_up_scales, 2 * width * e + 1, 2, width, hidden);
    matrices[e][2] = rows_of(down_codes, down_scales, hidden * e, 1, hidden, width);
    for (int i = 0; i < 3; ++i) linears[e][i] = (blockscale_linear){sizeof(blockscale_linear), &matrices[e][i]};
    experts[e] = (blockscale_expert){sizeof(blockscale_expert), &linears[e][0], &linears[e][1], &linears[e][2]};
  }
  return message(blockscale_moe_pack(plan, experts, count, NULL, &weights));
}

const char* workspace_bytes(int64_t tokens, int64_t* bytes) {
  return message(blockscale_plan_workspace_bytes(plan, tokens, bytes));
}

const char* repeat(int64_t count, int64_t tokens, const void* input, const void* ids, const float* factors,
                   void* output, void* workspace, int64_t bytes, void* stream) {
  const blockscale_moe_args args = {.size = sizeof args,
                                    .weights = weights,
                                    .tokens = tokens,
                                    .input = input,
                                    .output = output,
                                    .topk_ids = ids,
                                    .topk_weights = factors,
                                    .workspace = workspace,
                                    .workspace_bytes = bytes,
                                    .stream = stream};
  blockscale_status status = 0;
  while (status == 0 && count-- > 0) status = blockscale_moe_run(plan, &args);
  return message(status);
}
