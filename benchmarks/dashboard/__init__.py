"""How long the dashboard makes people wait."""
