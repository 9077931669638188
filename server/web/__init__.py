"""The web page. It is rendered here, and has no scripts and no outside assets."""
