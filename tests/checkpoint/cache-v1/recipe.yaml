# cache/ is what `yafsdp prepare` made of this recipe for each objective, in format version 1.
# pretrain.jsonl and sft.jsonl are what the runs on it logged. Never regenerate them.
output_dir: run
model:
  name: tiny
  config: {hidden_size: 16, intermediate_size: 24, num_hidden_layers: 1, tie_word_embeddings: true}
data: {path: rows.jsonl, seq_len: 24, cache_dir: cache}
train: {steps: 4, global_batch_size: 6, micro_batch_size: 2, log_every: 1, precision: fp32}
optim: {lr: 1e-2, warmup_steps: 2, eps: 1e-4}
tracking: {enabled: false}
