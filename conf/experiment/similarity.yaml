# @package _global_
# Learn graded scores of two texts: data.path, data.inputs=[a,b], data.target.
defaults:
  - override /data: text
  - override /task: similarity
  - override /model: sentence_encoder
  - override /schedule: cosine

name: similarity
data:
  target_kind: number
optimizer:
  learning_rate: 3.0e-3
trainer:
  epochs: 10
  batch_size: 64
