"""Online inference: streams and forecasts."""
