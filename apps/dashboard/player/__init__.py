"""What every tab shows of a scene: its video, the car's state, and what is drawn on its frames."""
