"""Inference queries: likelihoods, filtering, smoothing, decoding and path sampling."""
