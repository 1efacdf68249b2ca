"""The run folder: config, metrics, episodes, checkpoints, trackers."""
