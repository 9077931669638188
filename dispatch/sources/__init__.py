"""Where tables come from: folders, and servers."""
