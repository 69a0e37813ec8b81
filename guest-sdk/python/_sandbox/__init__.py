"""The parts that exist only within the interpreter that a node runs."""
