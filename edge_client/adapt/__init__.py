"""Learning from calls, and choosing the server and the plan of the next ones."""
