# What people use in place of a penalty. The shares come from --tune --lr 0.006.
arms:
  smoothing: {label_smoothing: 0.0032}
  dropout: {dropout: 0.63}
  keep-best: {keep_best: true}
