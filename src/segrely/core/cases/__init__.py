"""One case's files: what their names tell, and reading their scans."""
