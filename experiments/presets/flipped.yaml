# The digits with a fifth of the training labels flipped, where early stopping wins. Its strengths have the
# lowest validation loss at the last epoch. The studies use it, and so does `torchreg compare --config` with this file.
label_noise: 0.2
epochs: 100
batch_size: 64
lr: 3.0e-3
arms:
  none: {}
  weight-decay:  # with Adam, this is AdamW at twice the strength
    penalty: {class_path: L2, init_args: {strength: 1.0, biases: true, norms: true}}
    mode: decoupled
  l2:
    penalty: {class_path: L2, init_args: {strength: 5.7e-3}}
  l1:
    penalty: {class_path: L1, init_args: {strength: 1.8e-3}}
    mode: proximal
    # Without a warm-up, the prox zeroes the network before it has learnt anything.
    schedule: &warm-up {class_path: Linear, init_args: {start: 0, end: 1, steps: 100}}
  elastic-net:
    penalty: {class_path: ElasticNet, init_args: {strength: 3.2e-3}}
    mode: proximal
    schedule: *warm-up
  spectral:
    penalty: {class_path: SpectralNorm, init_args: {strength: 3.2e-2}}
  lipschitz:
    penalty: {class_path: Lipschitz, init_args: {strength: 1.0, target: 9.5}}
  auto: {penalty: auto}  # Regularize(keep_best=True), which chooses
