"""The pages, figures and tables that people read: of a site, a federation and an audit."""
