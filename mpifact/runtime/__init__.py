"""The infrastructure that runs any solver: the driver loop, checkpoints and the output directory."""
