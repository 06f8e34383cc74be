"""ROSE's cost, and its motive."""
