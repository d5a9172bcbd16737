epochs: 1
seeds: [0]
tune: true
tune_seeds: [1]
arms:
  sparse:
    penalty: {class_path: L1, init_args: {strength: 1.0e-3}}
    mode: proximal
    schedule: {class_path: TargetSparsity, init_args: {fraction: 0.5}}
  max-norm: {penalty: L2, bound: 0.3, per: unit}
  none: {}
