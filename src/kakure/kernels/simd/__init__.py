"""Vector types, elementary functions and block layout."""
