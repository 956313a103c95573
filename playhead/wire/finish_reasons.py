from playhead.wire.neutral import FINISH_BY_REASON, classify_finish  # TEMP-ALIAS
from playhead.wire.neutral import Finish as Finish  # TEMP-ALIAS

KNOWN_REASONS = FINISH_BY_REASON  # TEMP-ALIAS
finish_of = classify_finish  # TEMP-ALIAS
