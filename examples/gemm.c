/* Quantizes a matrix to MXFP4, and multiplies by it on the CPU. */
#include <blockscale/blockscale.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 2, N = 4, K = 64 };

static void check(blockscale_status status) {
  if (status == BLOCKSCALE_OK) return;
  fprintf(stderr, "%s\n", blockscale_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  float weight[N][K];
  float input[M][K];
  for (int k = 0; k < K; ++k) {
    for (int n = 0; n < N; ++n) weight[n][k] = (float)(n + 1); /* MXFP4 holds these exactly. */
    for (int m = 0; m < M; ++m) input[m][k] = (float)(m + 1);
  }

  uint8_t codes[N][K / 2];
  uint8_t scales[N][K / 32];
  const blockscale_matrix matrix = {
      .size = sizeof matrix, .format = BLOCKSCALE_MXFP4, .rows = N, .cols = K, .codes = codes, .scales = scales};
  const blockscale_quantize_args quantize = {.size = sizeof quantize,
                                             .dtype = BLOCKSCALE_F32,
                                             .input = weight,
                                             .output = &matrix,
                                             .recipe = BLOCKSCALE_MX_RCEIL};
  check(blockscale_quantize(&quantize));

  /* Once: plan, and pack for that plan. */
  const blockscale_gemm_desc desc = {.size = sizeof desc,
                                     .device = BLOCKSCALE_CPU,
                                     .format = BLOCKSCALE_MXFP4,
                                     .dtype = BLOCKSCALE_F32,
                                     .n = N,
                                     .k = K};
  const blockscale_linear linear = {.size = sizeof linear, .weight = &matrix};
  blockscale_plan* plan = NULL;
  blockscale_weights* weights = NULL;
  check(blockscale_gemm_plan(&desc, &plan));
  check(blockscale_gemm_pack(plan, &linear, 1, NULL, &weights));

  int64_t workspace_bytes = 0;
  check(blockscale_plan_workspace_bytes(plan, M, &workspace_bytes));
  char* memory = malloc((size_t)workspace_bytes + 255);
  if (memory == NULL) return EXIT_FAILURE;

  /* Any number of times, at any batch size that the workspace covers. */
  float output[M][N];
  const blockscale_gemm_args args = {.size = sizeof args,
                                     .weights = weights,
                                     .m = M,
                                     .input = input,
                                     .output = output,
                                     .workspace = memory + -(uintptr_t)memory % 256,
                                     .workspace_bytes = workspace_bytes};
  check(blockscale_gemm_run(plan, &args));

  int wrong = 0;
  for (int m = 0; m < M; ++m) {
    for (int n = 0; n < N; ++n) {
      printf("%g%c", output[m][n], n + 1 < N ? ' ' : '\n');
      wrong += output[m][n] != (float)(K * (m + 1) * (n + 1));
    }
  }

  free(memory);
  blockscale_weights_destroy(weights);
  blockscale_plan_destroy(plan);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
