from playhead.cli.inputs import load_home_and_config
from playhead.cli.inputs import open_store as open_store  # TEMP-ALIAS

home_and_config = load_home_and_config  # TEMP-ALIAS
