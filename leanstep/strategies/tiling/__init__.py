"""Run the parts of a step that are independent along some axis in tiles, and redo each tile in backward."""
