"""Cheaper forms of the element-wise work in a layer."""
