"""What `cutline.plan` and `cutline.bench` do, and what they return."""
