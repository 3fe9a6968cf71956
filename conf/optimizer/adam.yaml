_target_: keras.optimizers.Adam
learning_rate: 1.0e-3
