"""Starting and supervising a node's ranks."""
