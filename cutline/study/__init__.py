"""What `cutline.plan`, `cutline.bench` and `cutline.calibrate` do, and what they return."""
