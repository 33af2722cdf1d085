# The keys of projects/loop.py, which every bundled project shares.
epochs: 10
steps: null              # a budget in place of epochs; `eval_every` and `halve_every` then count steps
batch_size: 128          # over all ranks, for one update
num_workers: 0
eval_every: 1            # epochs
amp: null                # bf16, or fp16 with a loss scaler
compile: false
parallel: ddp            # or fsdp
find_unused_parameters: false
optim:
  lr: 1e-3
  weight_decay: 0.01
  clip: 1.0              # of the gradient's norm; null for none
  accumulate: 1          # pieces in which a rank takes its share of a batch
  schedule: cosine       # linear, halving or constant
  warmup_steps: 50
  halve_every: 10        # epochs, for `halving`
