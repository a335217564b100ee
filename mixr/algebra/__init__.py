"""Index expressions, scalar expressions and the kernel forms made of them. No xDSL here."""
