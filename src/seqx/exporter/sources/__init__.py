"""Turns a SOURCE and its options into a ready module, example inputs and notes."""

from seqx.exporter.sources.examples import Example, make_example
from seqx.exporter.sources.loading import load_source
from seqx.exporter.sources.options import SourceOptions
from seqx.exporter.sources.source import Source

__all__ = ["Example", "Source", "SourceOptions", "load_source", "make_example"]
