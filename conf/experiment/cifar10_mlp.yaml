# @package _global_
# CIFAR-10 with a deep dense network.
defaults:
  - override /data: cifar10
  - override /model: deep_mlp

name: cifar10_mlp
trainer:
  epochs: 20
  batch_size: 32
