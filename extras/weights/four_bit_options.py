from extras.weights.four_bit import require_lora as require_lora  # SHIM
from support.hub import four_bit_options as given_by  # noqa: F401  # SHIM
