# What holding the spectral gradient costs in test loss.
data: fashion-mnist
arms:
  every-1: {penalty: {class_path: SpectralNorm, init_args: {strength: 5.7e-2, every: 1}}}
  every-4: {penalty: {class_path: SpectralNorm, init_args: {strength: 5.7e-2, every: 4}}}
  every-8: {penalty: {class_path: SpectralNorm, init_args: {strength: 5.7e-2, every: 8}}}
  every-16: {penalty: {class_path: SpectralNorm, init_args: {strength: 5.7e-2, every: 16}}}
