"""Generates text from packed weights. Under torchrun the ranks share the model.

python generate.py openai/gpt-oss-20b
python generate.py HuggingFaceTB/SmolLM2-135M-Instruct --quantize nvfp4
torchrun --nproc-per-node 2 generate.py openai/gpt-oss-20b --parallel experts
"""

import argparse
import os

import blockscale
import torch
import transformers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
parser.add_argument("--prompt", default="The capital of France is")
parser.add_argument("--tokens", type=int, default=32)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
mode = parser.add_mutually_exclusive_group()
mode.add_argument("--quantize", choices=["nvfp4", "mxfp4", "mxfp8"], help="for a model that is not quantized yet")
mode.add_argument("--parallel", choices=["experts", "tensor"])
options = parser.parse_args()

if options.device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if options.parallel:
    torch.distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")

if options.quantize:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model = blockscale.quantize_model(model, options.quantize).to(options.device)
else:
    model = blockscale.from_pretrained(options.model, device=options.device, parallel=options.parallel)

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
prompt = tokenizer(options.prompt, return_tensors="pt").to(options.device)
# Without sampling, every rank chooses the same tokens.
tokens = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
if os.environ.get("RANK", "0") == "0":
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
if options.parallel:
    torch.distributed.destroy_process_group()
