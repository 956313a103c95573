from playhead.proxy.admission import LocalServer as LocalServer  # TEMP-ALIAS
