# @package _global_
defaults:
  - /loop
  - _self_

entry: projects.classify:main
launch:
  objective: max:accuracy
epochs: 12
batch_size: 64
optim:
  lr: 5e-3
data:
  path: null             # a folder with train/CLASS/ and val/CLASS/; null for the bundled digits
  image_size: 224
model:
  widths: [32, 64]       # for photographs, try [64, 128, 256, 512]
  depth: 1               # blocks of each width
  drop_path: 0.1         # reached at the last epoch
label_smoothing: 0.1
aux_weight: 0.4
