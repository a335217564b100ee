"""Many jobs over many cores, cards and machines. Each job runs in a process that it may crash."""
