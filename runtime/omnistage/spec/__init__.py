"""The OmniPipeline resource: its fields, its rules and the graph that it describes."""
