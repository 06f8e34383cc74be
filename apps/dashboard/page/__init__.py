"""The page around the tabs: its layout, styles and link to the server."""
