# What people use in place of a penalty. The shares come from --tune.
arms:
  smoothing: {label_smoothing: 0.0032}
  dropout: {dropout: 0.63}
  keep-best: {keep_best: true}
