# @package _global_
# Handwritten 8x8 digits. Needs no download.
defaults:
  - override /data: digits
  - override /schedule: cosine

name: digits
optimizer:
  learning_rate: 3.0e-3
trainer:
  epochs: 30
