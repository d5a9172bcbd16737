data: fashion-mnist
model: mlp
tune: true
tune_seeds: [100]
arms:
  none: {}
  l2: {penalty: L2}
  l1:
    penalty: L1
    mode: proximal
    schedule: {class_path: Linear, init_args: {start: 0, end: 1, steps: 100}}
  spectral: {penalty: SpectralNorm}
