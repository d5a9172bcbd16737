# The settings of `torchreg compare`. A data set's preset, then --config, then flags override them.
data: digits
data_dir: data
data_args: {}
model: mlp
model_args: {}
epochs: 50
optimizer: adam
lr: 3.0e-3
lr_decay: none
label_noise: 0.0
seeds: [0, 1, 2]
tune: false
auto: false
tune_seeds: [100, 101]
trainer: {}

# For digits.yaml's set-up. On a grid of half decades, these strengths and this target have the lowest mean
# validation loss at the last epoch, on seeds 100 to 102. For l2, whose runs spike when it is stronger, also 0 to 2.
arms:
  none: {}
  weight-decay:  # with Adam, this is AdamW at twice the strength
    penalty: {class_path: L2, init_args: {strength: 0.32, biases: true, norms: true}}
    mode: decoupled
  l2:
    penalty: {class_path: L2, init_args: {strength: 1.0e-4}}
  l1:
    penalty: {class_path: L1, init_args: {strength: 3.2e-5}}
    mode: proximal
    # Without a warm-up, the prox zeroes the network before it has learnt anything.
    schedule: &warm-up {class_path: Linear, init_args: {start: 0, end: 1, steps: 100}}
  elastic-net:
    penalty: {class_path: ElasticNet, init_args: {strength: 3.2e-5}}
    mode: proximal
    schedule: *warm-up
  spectral:
    penalty: {class_path: SpectralNorm, init_args: {strength: 3.2e-3, every: 4}}
  lipschitz:
    penalty: {class_path: Lipschitz, init_args: {strength: 1.0, target: 30, every: 2}}
  auto: {penalty: auto}  # Regularize(keep_best=True), which chooses
