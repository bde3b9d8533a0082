"""The process that runs one replica of a stage."""
