"""The `torchreg` command. Only its flags and output files are public."""
