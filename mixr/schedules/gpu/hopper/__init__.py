"""Products on chips with wgmma and a copy engine, where warp groups have separate jobs."""
