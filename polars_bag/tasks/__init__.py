"""Task-specific behavior of forests, such as classification or survival, and response encoding."""
