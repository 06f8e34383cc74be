"""From frames and questions to tiles and token trees."""
