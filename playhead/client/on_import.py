from playhead.client.inner_calls import on_import as on_import  # TEMP-ALIAS
