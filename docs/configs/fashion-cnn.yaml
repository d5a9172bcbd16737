data: fashion-mnist
model: cnn
tune: true
tune_seeds: [100]
arms:
  none: {}
  l2: {penalty: L2}
  operator: {penalty: SpectralNorm}
  reshape:
    penalty: {class_path: SpectralNorm, init_args: {conv: reshape}}
