"""What other tools have decoded or segmented: vendors' folders, tables and AnnData."""
