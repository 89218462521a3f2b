/* The steps around grouped products, for experts that are trained or have adapters and so cannot run as one fused
 * layer. blockscale.h's rules on structs and streams hold here too. Only GPUs have them.
 *
 * A slot is one of a token's top_k choices, numbered token * top_k + choice. The caller gives each slot that is in use
 * a row. Strides and widths are in elements, and a width is a multiple of 8. All arithmetic is in FP32.
 */
#ifndef BLOCKSCALE_ROWS_H
#define BLOCKSCALE_ROWS_H

#include "blockscale.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Gathering and combining are each other's gradient. */
typedef struct blockscale_rows_args {
  size_t size;
  blockscale_device device;
  blockscale_dtype dtype;
  int64_t tokens;
  int64_t top_k;
  int64_t rows;
  int64_t width;
  const void* input; /* [tokens, width] to gather, [rows, width] to combine */
  int64_t input_stride;
  void* output; /* the other of those */
  int64_t output_stride;
  const int32_t* indices; /* to gather, each row's slot; to combine, each slot's row. One out of range means none. */
  const float* weights;   /* [tokens, top_k]; NULL means 1 */
  /* Only to gather, and both or neither: `dots` is [tokens, top_k]. A slot that has a row gets the product of its
   * token's input with that row of `others`, which is its weight's gradient. The other slots are not written. */
  const void* others;
  int64_t others_stride;
  float* dots;
  void* stream;
} blockscale_rows_args;

/* A row gets its slot's token times its weight, and zeros if it has no slot. */
BLOCKSCALE_API blockscale_status blockscale_gather_rows(const blockscale_rows_args* args);
/* A token gets the weighted sum of its slots' rows, in the order of its choices. */
BLOCKSCALE_API blockscale_status blockscale_combine_rows(const blockscale_rows_args* args);

typedef struct blockscale_activate_args {
  size_t size;
  /* It gives the device, the type, the width (`intermediate`) and the activation. It has no weights_on_input. */
  const blockscale_moe_desc* experts;
  int64_t rows;
  /* [rows, width] each. Without a gate there is only `up`. A gated `up` of NULL means that `gate` is twice as wide, and
   * has each gate's value before its up's. */
  const void* gate;
  int64_t gate_stride;
  const void* up;
  int64_t up_stride;
  const int32_t* slots; /* [rows] or NULL; a row with a negative one gets zeros */
  void* hidden;         /* [rows, width] */
  int64_t hidden_stride;
  /* If either is not NULL, `hidden` is read as the hidden values' gradient, and these get the gradients of `gate` and
   * `up`, in their shapes. */
  void* grad_gate;
  int64_t grad_gate_stride;
  void* grad_up;
  int64_t grad_up_stride;
  void* stream;
} blockscale_activate_args;

BLOCKSCALE_API blockscale_status blockscale_activate(const blockscale_activate_args* args);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSCALE_ROWS_H */
