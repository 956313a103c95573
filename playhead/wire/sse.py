from playhead.wire.streams import SseSplitter  # TEMP-ALIAS
from playhead.wire.streams import is_sse as is_sse  # TEMP-ALIAS

Splitter = SseSplitter  # TEMP-ALIAS
