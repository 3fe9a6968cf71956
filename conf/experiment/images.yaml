# @package _global_
# Classify images, one folder per class: data.path.
defaults:
  - override /data: images
  - override /model: cnn
  - override /schedule: cosine

name: images
optimizer:
  learning_rate: 2.0e-3
trainer:
  epochs: 12
