"""Parameter domains, statistics, links and Newton steps."""
