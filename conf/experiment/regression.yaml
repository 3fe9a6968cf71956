# @package _global_
# Predict a number from a table: data.path, data.target.
defaults:
  - override /data: regression
  - override /task: regression

name: regression
optimizer:
  learning_rate: 3.0e-3
trainer:
  epochs: 50
  patience: 10
