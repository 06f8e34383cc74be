"""The networks: Leo, ROSE and their parts."""
