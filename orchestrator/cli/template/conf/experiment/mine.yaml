# @package _global_
# Keep the line above. This file holds only what differs from the defaults, which `--cfg job` prints.
defaults:
  - override /data: digits
  - override /schedule: cosine

name: mine
model:
  _target_: mine.MyModel
  units: 128
  dropout: 0.1
data:
  batch_transform: mine.add_noise
hooks: [mine.log_error_rate]
optimizer:
  learning_rate: 3.0e-3
trainer:
  epochs: 20
