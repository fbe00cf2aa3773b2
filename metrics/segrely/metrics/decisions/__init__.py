"""From scores to decisions: what review buys, which cases fail, and which to flag."""
