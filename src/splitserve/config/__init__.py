"""The options as users give them (`engine`), and the groups that they resolve to."""
