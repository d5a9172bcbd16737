# What holding the spectral gradient costs in test loss.
label_noise: 0.2
epochs: 100
batch_size: 64
lr: 3.0e-3
arms:
  every-1: {penalty: {class_path: SpectralNorm, init_args: {strength: 3.2e-2, every: 1}}}
  every-4: {penalty: {class_path: SpectralNorm, init_args: {strength: 3.2e-2, every: 4}}}
  every-8: {penalty: {class_path: SpectralNorm, init_args: {strength: 3.2e-2, every: 8}}}
  every-16: {penalty: {class_path: SpectralNorm, init_args: {strength: 3.2e-2, every: 16}}}
