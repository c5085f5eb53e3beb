"""Error on labelled data, for a split model and for a pruned one."""
