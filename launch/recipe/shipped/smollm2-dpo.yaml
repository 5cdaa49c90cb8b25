# Aligns a 135M chat model to preferences, against a frozen copy. It runs on a laptop's CPU.
objective: dpo
output_dir: runs/smollm2-dpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: preferences.jsonl   # prompt, chosen and rejected
  seq_len: 1024
dpo:
  beta: 0.1
train:
  steps: 10
  global_batch_size: 4
  micro_batch_size: 1
  log_every: 2
optim:
  lr: 1e-5
  schedule: constant
  weight_decay: 0
checkpoint:
  keep: 1
