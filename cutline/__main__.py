"""Runs the `cutline` command as `python -m cutline`."""

from cutline.cli import main

main()
