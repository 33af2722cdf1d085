# @package _global_
defaults:
  - /loop
  - _self_

entry: projects.superres:main
launch:
  objective: max:psnr
epochs: 12
batch_size: 16
optim:
  lr: 2e-3
  weight_decay: 0.0
  schedule: halving
  halve_every: 4
data:
  path: null             # a folder of images, of which every tenth is held out; null for drawn ones
  drawn: 1000
  patch: 48
model:
  scale: 2
  width: 32
  depth: 3
