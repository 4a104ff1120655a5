from support.rows.messages import Number as Number  # SHIM
from support.rows.messages import as_object as as_object  # SHIM
from support.rows.messages import as_text as as_text  # SHIM
from support.rows.messages import is_blank as is_blank  # SHIM
from support.rows.messages import with_booleans as with_booleans  # SHIM
