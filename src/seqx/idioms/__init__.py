"""What is known about particular libraries: stand-ins, replacements and corrections."""
