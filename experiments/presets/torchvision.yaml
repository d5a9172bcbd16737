# For fashion-mnist, mnist and cifar10.
train_size: 2000
val_size: 2000
lr: 2.0e-3
lr_decay: cosine
