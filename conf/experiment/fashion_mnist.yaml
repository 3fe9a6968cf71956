# @package _global_
# Fashion-MNIST with a small CNN.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn
  - override /schedule: cosine

name: fashion_mnist
optimizer:
  learning_rate: 2.0e-3
trainer:
  epochs: 5
  batch_size: 64
