# @package _global_
defaults:
  - /loop
  - _self_

entry: projects.lm:main
launch:
  objective: val_loss
epochs: null
steps: 600
eval_every: 100          # steps
batch_size: 32           # windows
optim:
  lr: 3e-3
  accumulate: 2
  halve_every: 200
data:
  path: null             # a UTF-8 text file; null for the reference topics that come with Python
  stream: null           # or a data set for Hugging Face's load_dataset, by its name or its folder
  column: text           # of that data set
  context: 64            # tokens in a window
  test_windows: 256
model:
  pretrained: null       # a Hugging Face model to fine-tune with LoRA, such as distilbert/distilgpt2
  width: 96              # these three are of the small model, which reads bytes
  heads: 4
  depth: 2
lora:
  rank: 8
  alpha: 16
  dropout: 0.05
  targets: null          # names of modules; null for PEFT's choice
