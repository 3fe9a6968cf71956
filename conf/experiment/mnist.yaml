# @package _global_
# MNIST with a small CNN.
defaults:
  - override /data: mnist
  - override /model: cnn
  - override /schedule: cosine

name: mnist
trainer:
  epochs: 3
  batch_size: 64
