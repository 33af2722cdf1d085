# @package _global_
defaults:
  - /loop
  - _self_

entry: projects.seq2seq:main
launch:
  objective: max:exact_match
epochs: 8
batch_size: 64
eval_every: 2
optim:
  lr: 3e-3
  warmup_steps: 200
data:
  path: null             # lines of source, a tab, and target; null for generated sums
  problems: 20000
  digits: 3
  answer_after: "#"      # a target's answer is what follows the last of these
model:
  width: 64
  heads: 4
  depth: 2
  dropout: 0.0
