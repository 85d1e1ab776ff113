"""Model files, stream files and pickles."""
