data: fashion-mnist
model: cnn
arms:
  none: {}
  l2: {penalty: {class_path: L2, init_args: {strength: 5.7e-3}}}
  operator: {penalty: {class_path: SpectralNorm, init_args: {strength: 1.8e-2}}}
  reshape: {penalty: {class_path: SpectralNorm, init_args: {strength: 5.7e-2, conv: reshape}}}
