# A small LLaMA that learns Python from the standard library's sources, read as bytes.
objective: pretrain
output_dir: runs/demo
model:
  name: demo
data:
  path: builtin:python-stdlib
  seq_len: 128
train:
  steps: 100
  global_batch_size: 24   # splits over 1, 2, 3, 4, 6, 8 and 12 ranks
  micro_batch_size: 12
  log_every: 5
optim:
  lr: 3e-3
  warmup_steps: 10
checkpoint:
  every: 50
