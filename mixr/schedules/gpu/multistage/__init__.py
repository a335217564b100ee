"""Products on chips where each warp both loads and multiplies, and a block moves step by step."""
