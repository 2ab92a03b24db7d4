"""EAGLE-3 and MTP: heads that draft one level of a tree in each forward pass."""
