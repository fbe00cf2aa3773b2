"""What is segmented: channels, regions, and the schemes that number their labels."""
