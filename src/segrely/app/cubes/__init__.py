"""The three containers: their description, their configuration files and their tasks."""
