# @package _global_
# Answer text with text. Uses the dialogue package (data.language=english|korean), or data.path, data.inputs, data.target.
defaults:
  - override /data: dialogue
  - override /task: seq2seq
  - override /model: gru
  - override /schedule: cosine

name: chatbot
optimizer:
  learning_rate: 3.0e-3
schedule:
  warmup_steps: 20
trainer:
  epochs: 6
