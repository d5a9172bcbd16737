"""`make suite`: one `Auto` run against early stopping, tuned weight decay and a grid, on many tasks."""
