"""People's answers, from any tab: the file that holds them, and the queue that sends them."""
