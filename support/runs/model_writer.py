from support.runs.saving import export_dtype as export_dtype  # SHIM
