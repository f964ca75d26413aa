from small_graphs import in_a_workspace  # noqa: F401
