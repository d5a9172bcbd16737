# Few examples, so that the network overfits within seconds.
train_size: 300
val_size: 300
epochs: 100
batch_size: 32
