"""What several pages share: words, views of results, tables, findings and figures."""
