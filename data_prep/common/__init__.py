"""What every source shares: finding files, gathering questions, and writing the scene files."""
