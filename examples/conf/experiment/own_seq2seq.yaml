# @package _global_
defaults:
  - chatbot

name: own_seq2seq
model:
  _target_: own_seq2seq.Chatbot
  units: 128
  dropout: 0.1
data:
  # The dialogue package is too small to generalise from, so this model learns all of it by heart.
  validation_fraction: 0
  max_tokens: 32
optimizer:
  learning_rate: 1.0e-2
trainer:
  epochs: 20
