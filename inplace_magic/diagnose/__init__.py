"""What the kinds of fault share: the tensor's names, the causes, the labels and the words."""
