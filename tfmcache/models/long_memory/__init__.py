"""What a stream remembers beyond its window. Start at memory.py."""
