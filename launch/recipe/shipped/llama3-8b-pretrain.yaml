# Pre-trains Llama 3 8B from fresh weights, 4M tokens a step. Planned for 16 A100s of 80 GB.
objective: pretrain
output_dir: runs/llama3-8b-pretrain
model:
  name: llama3-8b
data:
  path: corpus   # token files from `yafsdp prepare`, or text
  tokenizer: meta-llama/Meta-Llama-3-8B   # gated: set HF_TOKEN
  seq_len: 8192
train:
  steps: 40000
  global_batch_size: 512
  micro_batch_size: 1
  recompute_layers: 0
optim:
  lr: 3e-4
  warmup_steps: 2000
checkpoint:
  every: 250
