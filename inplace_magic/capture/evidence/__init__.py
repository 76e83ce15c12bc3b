"""Lines, names, holders and the graph. All of it is dear, and worked out only after a fault."""
