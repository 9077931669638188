"""Loading tables from folders and from table servers."""
