"""Jobs are spread over cores, GPUs and machines. Each runs in a process that it may crash."""
