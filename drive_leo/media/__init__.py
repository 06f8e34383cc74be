"""Images and video: reading them, and writing previews for a browser."""
