"""What backward will need: a record of each tensor, copies of its values, and the writes to it."""
