objective: dpo
output_dir: run
model:
  name: tiny
  path: null
  config:
    hidden_size: 16
    intermediate_size: 24
    num_hidden_layers: 1
    tie_word_embeddings: true
  attention: auto
  fused: true
data:
  path:
  - path: pairs.jsonl
    weight: null
    columns: null
  eval_path: []
  columns: {}
  seq_len: 32
  tokenizer: null
  chat_template: null
  cache_dir: null
train:
  steps: 10
  global_batch_size: 6
  micro_batch_size: 2
  precision: fp32
  recompute_layers: 0
  compile: false
  seed: 0
  log_every: 1
  eval_every: 0
  max_skipped_steps: 10
  timeout_s: 600.0
  join_timeout_s: 1800.0
  profile: false
optim:
  lr: 0.03
  warmup_steps: 2
  schedule: cosine
  decay_steps: null
  min_lr_ratio: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
  weight_decay: 0.1
  max_grad_norm: 1.0
sharding:
  mode: full
  group_size: null
  offload: false
  memory_budget: 0
  reduce: auto
  quantize_gathers: false
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  targets: []
dpo:
  beta: 0.1
checkpoint:
  every: 6
  keep: 3
tracking:
  enabled: false
  uri: null
  experiment: null
