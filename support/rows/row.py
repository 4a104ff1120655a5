from support.rows.readers import MAX_MESSAGES as MAX_MESSAGES  # SHIM
from support.rows.readers import NOT_UNICODE as NOT_UNICODE  # SHIM
from support.rows.readers import Row as Row  # SHIM
from support.rows.readers import is_message as is_message  # SHIM
from support.rows.readers import is_unicode as is_unicode  # SHIM
