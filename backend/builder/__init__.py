"""What visitors emit through: tensors with logical axes, and the operations on them."""
