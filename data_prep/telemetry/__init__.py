"""How the car moved: reading its logs, and the state and the plan that they give a scene."""
