"""An OpenAI-compatible server for any model that drive-leo loads."""
