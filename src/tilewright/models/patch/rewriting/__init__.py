"""Makes a copy of a module's own forward in which some calls go to fused ones. All else in it stays as written."""
