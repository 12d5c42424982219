"""`tfl train TABLE --target COLUMN`: a graph file is written for the table, and trained as any other."""
