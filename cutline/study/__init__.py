"""Implements `cutline.plan` and `cutline.bench`. One run of either is called a study."""
