"""The Hopper and multistage main loops share these parts: operands, tiles, layouts and softmax."""
