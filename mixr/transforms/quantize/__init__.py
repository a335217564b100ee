"""Rewrite a graph's layers to int8, fp8 or int4, in the dialect's QDQ form. See docs/quantizing.md."""
