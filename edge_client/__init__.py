"""The device: runs the head, talks to the server, and replans."""
