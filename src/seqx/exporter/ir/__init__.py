"""The graph that every pass works on. Each op is defined once, with all its rules, in `ops`."""
