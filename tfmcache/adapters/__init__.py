"""The cached model inside other libraries. Each module imports its own library, and only that."""
