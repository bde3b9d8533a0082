"""`omnistage up`: a pipeline as processes on this machine."""
