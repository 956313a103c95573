from playhead.analysis.reading.responses import call_error as call_error  # TEMP-ALIAS
from playhead.analysis.reading.responses import read_response as read_response  # TEMP-ALIAS
from playhead.analysis.reading.responses import response_message as response_message  # TEMP-ALIAS

reply_to = read_response  # TEMP-ALIAS
said_in = response_message  # TEMP-ALIAS
error_of = call_error  # TEMP-ALIAS
