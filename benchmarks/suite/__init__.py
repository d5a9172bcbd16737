"""`make suite`: one run of `regularize` against early stopping and a tuned weight decay, on many tasks."""
