# Few examples and long steps, so that the network overfits within seconds.
train_size: 300
val_size: 300
epochs: 120
lr: 1.0e-2
