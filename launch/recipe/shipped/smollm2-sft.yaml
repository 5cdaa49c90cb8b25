# Fine-tunes all weights of a 135M chat model. It runs on a laptop's CPU.
objective: sft
output_dir: runs/smollm2-sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: train.jsonl   # chat, prompt/completion or Alpaca rows
  seq_len: 1024
train:
  steps: 20
  global_batch_size: 4
  micro_batch_size: 2
  log_every: 5
optim:
  lr: 1e-4
  schedule: constant
  weight_decay: 0
checkpoint:
  keep: 1
