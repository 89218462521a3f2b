"""Fine-tunes a packed mixture-of-experts model with LoRA, on its attention and its experts, and plots the loss.

python finetune_lora.py openai/gpt-oss-20b --text notes.txt
python finetune_lora.py ibm-granite/granite-3.1-1b-a400m-instruct --quantize nvfp4
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import blockscale
import peft
import torch
import transformers
from matplotlib.figure import Figure

HELD_OUT_WINDOWS = 8

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
parser.add_argument("--quantize", choices=["nvfp4", "mxfp4", "mxfp8"], help="for a model that is not quantized yet")
parser.add_argument("--text", type=Path, help="default: the language reference that comes with Python")
parser.add_argument("--output", type=Path, default=Path("adapter"), help="gets the adapter and losses.png")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
for name, default in (("steps", 100), ("batch", 2), ("context", 128), ("rank", 8)):
    parser.add_argument(f"--{name}", type=int, default=default)
options = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(topics.values())
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) // options.context <= HELD_OUT_WINDOWS:
    parser.error(f"--text has {len(tokens)} tokens, but needs {(HELD_OUT_WINDOWS + 1) * options.context}")
windows = tokens.unfold(0, options.context, options.context)
rows = [{"input_ids": window, "labels": window} for window in windows[torch.randperm(len(windows))]]

dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
model = blockscale.from_pretrained(options.model, device=options.device, dtype=dtype, quantize=options.quantize)
config = peft.LoraConfig(
    task_type="CAUSAL_LM",
    r=options.rank,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
)
model = peft.get_peft_model(model, config)

arguments = transformers.TrainingArguments(
    str(options.output),
    max_steps=options.steps,
    per_device_train_batch_size=options.batch,
    per_device_eval_batch_size=options.batch,
    learning_rate=5e-4,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    use_cpu=options.device == "cpu",
)
trainer = transformers.Trainer(
    model, arguments, train_dataset=rows[HELD_OUT_WINDOWS:], eval_dataset=rows[:HELD_OUT_WINDOWS]
)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
model.save_pretrained(options.output)

figure = Figure(figsize=(7, 3.5), layout="constrained")
axes = figure.subplots()
axes.plot([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], label="training")
axes.plot([0, options.steps - 1], [before, after], "o", label="held out")
axes.set(xlabel="step", ylabel="loss (nats per token)")
axes.legend()
figure.savefig(options.output / "losses.png")
print(json.dumps({"before": before, "after": after}))
