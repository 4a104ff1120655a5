from support.rows.shapes import Shape as Shape  # SHIM
