"""The `pcasynth` command."""
