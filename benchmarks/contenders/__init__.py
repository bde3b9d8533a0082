"""A three-stage relay on each system. Each is a program that prints what `benchmarks.load` measured."""
