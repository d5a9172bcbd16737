# Few examples and many steps, so that the test loss falls and then climbs within seconds.
train_size: 300
val_size: 300
epochs: 120
batch_size: 32
lr: 5.0e-3
