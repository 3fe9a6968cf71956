_target_: keras.optimizers.RMSprop
learning_rate: 1.0e-3
