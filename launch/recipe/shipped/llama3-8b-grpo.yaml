# Trains Llama 3 8B Instruct on maths problems that end in a number. Planned for 8 A100s of 80 GB.
objective: grpo
output_dir: runs/llama3-8b-grpo
model:
  path: meta-llama/Meta-Llama-3-8B-Instruct   # gated: set HF_TOKEN
data:
  path: train.jsonl   # prompt and answer
  seq_len: 1024
grpo:
  rewards: [final_number]
  system_prompt: 'Think step by step. End with "####" and the final number.'
  group_size: 8
  max_new_tokens: 512
  sampling_batch_size: 128
train:
  steps: 500
  global_batch_size: 128
  micro_batch_size: 8
  log_every: 1
optim:
  lr: 1e-6
  warmup_steps: 10
  schedule: constant
  weight_decay: 0
checkpoint:
  every: 50
