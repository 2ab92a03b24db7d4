"""Token Recycling and SuffixDecoding: trees from what the target has already computed."""
