"""Which line made which autograd node, and which backwards have run."""
