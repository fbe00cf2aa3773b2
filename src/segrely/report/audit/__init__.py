"""What `segrely audit` says. Without references, none of its words may speak for accuracy."""
