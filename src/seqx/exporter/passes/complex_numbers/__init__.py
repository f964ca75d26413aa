"""Takes the complex values out of a captured graph. No later stage meets one."""
