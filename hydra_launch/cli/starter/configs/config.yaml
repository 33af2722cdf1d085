# Override any key on the command line: python launch.py lr=0.003 num_gpus=2
entry: train:main
lr: 0.01
epochs: 20
