data: fashion-mnist
model: mlp
arms:
  none: {}
  l2: {penalty: {class_path: L2, init_args: {strength: 5.7e-3}}}
  l1:
    penalty: {class_path: L1, init_args: {strength: 5.6e-4}}
    mode: proximal
    schedule: {class_path: Linear, init_args: {start: 0, end: 1, steps: 100}}
  spectral: {penalty: {class_path: SpectralNorm, init_args: {strength: 5.7e-2}}}
