"""Turns a SOURCE and its options into a ready module, example inputs and notes."""

from seqx.sources.examples import Example, make_example
from seqx.sources.loading import load_source
from seqx.sources.options import SourceOptions
from seqx.sources.source import Source

__all__ = ["Example", "Source", "SourceOptions", "load_source", "make_example"]
