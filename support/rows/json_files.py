from support.rows.readers import JSON as JSON  # SHIM
