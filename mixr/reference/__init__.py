"""The reference evaluates a graph by each op's own meaning, with error bounds, and draws its inputs."""
