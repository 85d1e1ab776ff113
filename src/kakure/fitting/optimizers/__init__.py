"""Local optimization: EM and its acceleration."""
