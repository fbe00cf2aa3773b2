"""One site's pages."""
