"""What every part that uses torch needs of it."""
