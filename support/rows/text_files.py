from support.rows.readers import PIECE as PIECE  # SHIM
from support.rows.readers import between_words as between_words  # SHIM
