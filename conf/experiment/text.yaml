# @package _global_
# Classify text: data.path, data.inputs, data.target.
defaults:
  - override /data: text
  - override /model: bag_of_subwords

name: text
optimizer:
  learning_rate: 3.0e-3
trainer:
  epochs: 10
  batch_size: 64
  patience: 3
