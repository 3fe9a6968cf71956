_target_: keras.optimizers.SGD
learning_rate: 1.0e-2
momentum: 0.9
