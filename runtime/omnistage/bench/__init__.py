"""`omnistage bench`: loads a running pipeline through its API, as its clients would."""
