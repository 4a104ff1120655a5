from support.options import HUB_ID  # noqa: F401  # SHIM
