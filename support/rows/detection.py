from support.rows.encoding import advice as advice  # SHIM
from support.rows.shapes import find_among as find_among  # SHIM
from support.rows.shapes import find_shape as find_shape  # SHIM
from support.rows.shapes import read_keys as read_keys  # SHIM
from support.rows.shapes import renames as renames  # SHIM
