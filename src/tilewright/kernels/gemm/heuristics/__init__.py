"""The choice of a product's config: enumerate, filter, rank."""
