# run/ is this recipe on 2 ranks at step 6, inside its second epoch, in format version 1.
# unbroken.jsonl is what that run went on to log, and adapter_model.safetensors is its export at
# step 6. Never regenerate them: users' runs are like this.
objective: dpo
output_dir: run
model:
  name: tiny
  config: {hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, tie_word_embeddings: true}
lora: {rank: 2, alpha: 4}
data: {path: pairs.jsonl, seq_len: 32}
train: {steps: 10, global_batch_size: 6, micro_batch_size: 2, log_every: 1, precision: fp32}
optim: {lr: 3e-2, warmup_steps: 2, eps: 1e-4}
checkpoint: {every: 6}
tracking: {enabled: false}
