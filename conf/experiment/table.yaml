# @package _global_
# Classify the rows of a table: data.path, data.target.
defaults:
  - override /data: table

name: table
optimizer:
  learning_rate: 3.0e-3
trainer:
  epochs: 50
  patience: 10
