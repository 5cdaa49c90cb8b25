# Teaches a 135M chat model to come to an equation within 24 tokens. It runs on a laptop's CPU.
objective: grpo
output_dir: runs/smollm2-grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: train.jsonl   # prompt and answer
  seq_len: 512
grpo:
  rewards: [pattern, final_number]
  pattern: '\d = \$?\d'
  system_prompt: Answer with one equation.
  group_size: 8
  max_new_tokens: 24
train:
  steps: 15
  global_batch_size: 4
  micro_batch_size: 8
  log_every: 1
optim:
  lr: 2e-5
  schedule: constant
  weight_decay: 0
checkpoint:
  keep: 1
