"""Compiles loops and stretches of small nodes into programs, as a graph loads. docs/programs.md describes how."""
