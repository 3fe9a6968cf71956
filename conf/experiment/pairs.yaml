# @package _global_
# Tell which texts belong together. Uses the dialogue package, or data.path, data.inputs=[a,b] and an optional 0/1 data.target.
defaults:
  - override /data: dialogue
  - override /task: pairs
  - override /model: sentence_encoder
  - override /schedule: cosine

name: pairs
data:
  inputs: [question, answer]
  target: null
  target_kind: class
  negatives: 6
optimizer:
  learning_rate: 1.0e-2
trainer:
  epochs: 6
  batch_size: 512
