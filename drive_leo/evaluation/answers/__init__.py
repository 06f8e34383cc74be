"""Reading answers and references, and lining them up."""
