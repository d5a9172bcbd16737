# Few examples and wrong labels, so that the network overfits within seconds.
train_size: 300
val_size: 300
label_noise: 0.2
epochs: 100
