"""What a model hands to the metrics, in memory and as files."""
