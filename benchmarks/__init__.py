"""What `make bench` runs. Every figure is a ratio between things measured in turn, in one run."""
